"""A pool of Ray actors, which gives each call to whichever is free, and again to another if that one dies."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import ObjectLostError, OutOfMemoryError, RayActorError, RayError

from hansa.errors import HansaError
from hansa.runtime.workers import opened

MOST_DEATHS = 3  # for one call: by then its clients are the likely cause
_DEATHS = RayActorError, OutOfMemoryError, ObjectLostError


class Actors:
    """`kind` has the methods `greet()` and `answer(*call)`; the second gives what `workers.attempt` does.

    No call waits for an actor that the cluster has no room for, so it may shrink, or be busy with other work.
    """

    def __init__(self, kind: type, on_gpu: bool) -> None:
        self._kind: Any = ray.remote(num_cpus=int(not on_gpu), num_gpus=int(on_gpu))(kind)
        self._idle: deque[Any] = deque()
        self._starting: dict[Any, Any] = {}  # by the reference to their greeting

    def map(self, calls: Sequence[Sequence[Any]]) -> list[Any]:
        """Gives the replies in the order of the calls. The first error is raised as it comes, and ends the others."""
        waiting, deaths, replies = deque(range(len(calls))), Counter[int | None](), {}
        busy: dict[Any, tuple[Any, int]] = {}
        try:
            while waiting or busy:
                while waiting and self._idle:
                    actor, call = self._idle.popleft(), waiting.popleft()
                    busy[actor.answer.remote(*calls[call])] = actor, call
                self._start(len(waiting) - len(self._starting))
                [done], _ = ray.wait([*self._starting, *busy])
                actor, position = busy.pop(done) if done in busy else (self._starting.pop(done), None)
                try:
                    outcome = ray.get(done)
                except _DEATHS as death:
                    ray.kill(actor)  # in case it is only out of reach
                    deaths[position] += 1
                    _require_hope(deaths[position], position is None, len(calls), death)
                    waiting.extend([] if position is None else [position])
                    continue
                self._idle.append(actor)
                if position is not None:
                    replies[position] = opened(outcome)
        except RayError as error:
            raise HansaError(f"Ray failed with {type(error).__name__}: {_gist(error)}") from error
        finally:
            _kill([actor for actor, _ in busy.values()])
        return [replies[position] for position in range(len(calls))]

    def _start(self, count: int) -> None:
        for _ in range(count):
            actor = self._kind.remote()
            self._starting[actor.greet.remote()] = actor

    def close(self) -> None:
        _kill([*self._idle, *self._starting.values()])


def _require_hope(deaths: int, at_start: bool, calls: int, death: Exception) -> None:
    if at_start and deaths >= MOST_DEATHS * calls:
        raise HansaError(f"Ray's workers cannot start; is Hansa installed on every node? {_gist(death)}") from death
    if not at_start and deaths >= MOST_DEATHS:
        raise HansaError(
            f"{deaths} Ray workers in a row died on the same clients, perhaps for want of memory; try a smaller `chunk`"
        ) from death


def _gist(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


def _kill(actors: Sequence[Any]) -> None:
    # After `ray.shutdown` they are gone, and `ray.kill` would start a new cluster.
    for actor in actors if ray.is_initialized() else ():
        ray.kill(actor)
