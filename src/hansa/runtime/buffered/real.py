"""Buffers that real sites fill."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from itertools import islice

from hansa.core.exchange import Reply
from hansa.runtime.buffered.filling import Filling, Limits, Work
from hansa.runtime.coordinator import Coordinator
from hansa.runtime.masked.roll import abandon

_log = logging.getLogger("hansa")
_LOOK_SECONDS, _REMIND_SECONDS = 0.25, 30.0


class RealFilling(Filling):
    """A site's question stands until it is answered, so one that restarts takes it up again, and answers it once.

    Nothing is stored. A coordinator that restarts sets all sites to work anew, and no earlier answer fits that.
    """

    def __init__(self, coordinator: Coordinator, seed: int, limits: Limits) -> None:
        self._coordinator = coordinator.present()
        super().__init__(self._coordinator, seed, limits)
        self._finished: dict[int, Reply] = {}

    def close(self) -> None:
        self._coordinator.recall()

    def _fill(self, work: Work) -> Reply:
        reply = super()._fill(work)
        self._finished.clear()  # those that were too stale
        if len(reply.kept) < min(self._coordinator.quorum or 1, self._limits.buffer):
            abandon(reply, list(reply.kept)).absent.update(dict.fromkeys(self._working, "still at work"))
        return reply

    def _arrivals(self, work: Work, free: Iterator[int]) -> Iterator[int]:
        began = reminded = time.monotonic()
        ready = 0
        while (now := time.monotonic()) - began < (self._coordinator.deadline or math.inf):
            at_work = self._coordinator.at_work()  # a site that is gone keeps its question, but not its place
            if starting := list(islice(free, max(0, self._concurrency - at_work))):
                self._coordinator.assign(work.exchange, work.message, starting, work.held)
                self._working |= dict.fromkeys(starting, self._version)
            elif not self._working or (not at_work and ready >= (self._coordinator.quorum or math.inf)):
                return
            if finished := self._coordinator.take(work.exchange, _LOOK_SECONDS):
                client, reply = finished
                self._finished[client] = reply
                ready += bool(reply.kept) and not self._is_too_stale(self._version - self._working[client])
                yield client
            elif now - reminded > _REMIND_SECONDS:
                _log.warning("still waiting for some of %s", ", ".join(map(self.name, sorted(self._working)[:10])))
                reminded = now

    def _outcome(self, work: Work, version: int, clients: Sequence[int]) -> Reply:
        return work.exchange.merge([self._finished.pop(client) for client in clients])
