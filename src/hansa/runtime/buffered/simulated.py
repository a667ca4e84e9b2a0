"""Buffers that fill on a simulator's clock."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from hansa import randomness
from hansa.core.cohort import Cohort
from hansa.core.exchange import Reply
from hansa.core.plain import from_plain, to_plain
from hansa.runtime.buffered.filling import Filling, Limits, Work
from hansa.runtime.clock import SLOT, TIME, key_for, uniform
from hansa.runtime.simulator import Simulator


class SimulatedFilling(Filling):
    """A client trains only when its time is up, together with those that share its version.

    Until then it is three numbers, so memory is that of one message for each version at work, and of the buffer.
    """

    def __init__(self, simulator: Simulator, seed: int, limits: Limits) -> None:
        super().__init__(simulator, seed, limits)
        self._simulator, self._key, self._now = simulator, key_for(seed), 0.0
        self._ends: list[tuple[float, int, int]] = []  # a heap of time, version and client
        self._messages: dict[int, list[Any]] = {}  # by version, in plain form
        self.initial = {SLOT: {}}

    def invite(self, round: int, slots: dict[str, Any]) -> Cohort:
        stored = slots[SLOT]
        self._now, self._ends = stored.get("now", 0.0), list(stored.get("ends", ()))
        self._messages = dict(stored.get("messages", {}))
        self._working = {client: version for _, version, client in self._ends}
        return super().invite(round, slots)

    def slots(self) -> dict[str, Any]:
        wanted = sorted(v for v in set(self._working.values()) if not self._is_too_stale(self._version + 1 - v))
        messages = {version: self._messages[version] for version in wanted}
        return {SLOT: {"now": self._now, "ends": self._ends, "messages": messages}}

    def measurements(self, counted: Sequence[int]) -> dict[str, Any]:
        return {TIME: self._now} | super().measurements(counted)

    def _arrivals(self, work: Work, free: Iterator[int]) -> Iterator[int]:
        sent = zip(work.exchange.message, work.message, strict=True)
        self._messages[self._version] = [to_plain(node.member, value) for node, value in sent]
        while True:
            for client in islice(free, self._concurrency - len(self._working)):
                self._working[client] = self._version
                end = self._now + self._simulator.clock.duration(client, self._key)
                heapq.heappush(self._ends, (end, self._version, client))
            if not self._ends:
                return
            self._now, _, client = heapq.heappop(self._ends)
            yield client

    def _outcome(self, work: Work, version: int, clients: Sequence[int]) -> Reply:
        key, share = randomness.derive(self._seed, "dropout", version), self._simulator.dropout
        failing = {client: "dropped out" for client in clients if share and uniform(key, client) < share}
        sent = zip(work.exchange.message, self._messages[version], strict=True)
        message = [from_plain(node.member, plain) for node, plain in sent]
        reply = self._simulator.run(work.exchange, message, [c for c in clients if c not in failing], work.held)
        reply.absent |= failing
        return reply
