"""Simulated time: how long each client takes, from fetching a model to having its update."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import NormalDist
from typing import Any, TypeAlias

from hansa import randomness
from hansa.errors import InputError, require_between

Durations: TypeAlias = Sequence[float] | Mapping[Any, float] | Callable[[int], float] | str

RANDOM = "random"
SLOT, TIME = "clock", "simulated_time"  # its names in a run's state, and among the measurements
_FINGERPRINTED = 1000  # clients, of whom a function is asked so that a stored run can recognise it


class Clock:
    """`durations` is a list, a dict by name in which 1 is the default, a function of a client's position, or "random".

    Random ones, which also stand in for None, are log-normal with median 1: one client in a hundred takes ten or more.
    """

    def __init__(self, durations: Durations | None, clients: int, names: Sequence[str] | None) -> None:
        self.is_set, self._clients, self._names = durations is not None, clients, names
        self._given = self._reader(RANDOM if durations is None else durations)
        self._known = range(min(clients, _FINGERPRINTED) if callable(durations) else clients) if self._given else ()
        self._fingerprint = hashlib.sha256(repr([self.duration(c, 0) for c in self._known]).encode()).hexdigest()[:16]

    @property
    def settings(self) -> dict[str, Any]:
        return {"durations": self._fingerprint if self._given else RANDOM} if self.is_set else {}

    def duration(self, client: int, key: int) -> float:
        if not self._given:
            return math.exp(NormalDist().inv_cdf(uniform(key, client)))
        require_between(f"durations[{self._name(client)}]", given := self._given(client), 0, ends="()")
        return float(given)

    def _name(self, client: int) -> str:
        return self._names[client] if self._names else str(client)

    def _reader(self, durations: Any) -> Callable[[int], Any] | None:
        if callable(durations):
            return durations
        if isinstance(durations, Mapping):
            by_name = {str(name): duration for name, duration in durations.items()}
            if unknown := by_name.keys() - map(self._name, range(self._clients)):
                raise InputError(f"`durations` names {min(unknown)!r}, which is no client's name")
            return lambda client: by_name.get(self._name(client), 1.0)
        if isinstance(durations, str) and durations == RANDOM:
            return None
        if isinstance(durations, str) or not hasattr(durations, "__len__"):
            raise InputError(f'`durations` must be a list, a dict by name, a function or "random", not {durations!r}')
        if len(durations) != self._clients:
            raise InputError(f"`durations` has {len(durations)} numbers, and there are {self._clients} clients")
        return list(durations).__getitem__


def key_for(seed: int) -> int:
    return randomness.derive(seed, "durations")


def uniform(key: int, client: int) -> float:
    """Draws a client's number strictly between 0 and 1."""
    return ((int(randomness.fold(key, client)[0]) >> 11) + 0.5) / 2**52
