"""Stages, and the orders in which they are sound."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

from hansa.core.value import Value
from hansa.errors import InputError

# Takes `{T}@CLIENTS` and a weight `{float32}@CLIENTS`, while a process is traced, and gives `T@SERVER`.
Aggregator: TypeAlias = Callable[[Value, Value], Value]

# The places on a value's way from a client to the server.
_ZEROING, _CLIPPING, _WEIGHTING, _ROTATING, _ROUNDING, _WRAPPING, _SENDING = range(7)


@dataclass(frozen=True, eq=False)
class Role:
    """The first and last places at which a stage is sound, and why it cannot come later."""

    first: int
    last: int
    reason: str

    def may_precede(self, other: "Role") -> bool:
        return self.first <= other.last

    @property
    def sends(self) -> bool:
        return self.first == _SENDING


ANYWHERE = Role(_ZEROING, _WRAPPING, "the values have already been sent")
ZERO = Role(_ZEROING, _ZEROING, "it must judge each update at its original size")
CLIP = Role(_CLIPPING, _CLIPPING, "it must bound each update before that is weighted, rounded or sent")
REWEIGH = Role(_ZEROING, _CLIPPING, "the weights have already been used")
MEAN = Role(_WEIGHTING, _WEIGHTING, "it must weight each update before that is rounded, added or sent")
SUM = Role(_ROTATING, _WRAPPING, "the values have already been sent")
ROTATE = Role(_ZEROING, _ROTATING, "it must spread the values out before they are rounded or sent")
ROUND = Role(_ROUNDING, _ROUNDING, "it must make integers before they are wrapped or sent")
WRAP = Role(_WRAPPING, _WRAPPING, "the values have already been sent")
# These bring the values to the server, so a chain has at most one of them.
ENCODE, SPARSIFY, SECURE, GATHER, FUNCTION = (Role(_SENDING, _SENDING, "") for _ in range(5))

_RULES_OF_THEIR_OWN = (MEAN, SUM, SECURE, GATHER, FUNCTION)


@dataclass(frozen=True, repr=False)
class Stage:
    name: str
    role: Role
    body: Callable[[Aggregator, Value, Value], Value]
    written: str  # as the user wrote it, such as `clip(2.0)`

    def __repr__(self) -> str:
        return self.written


def show(stages: Sequence[Stage]) -> str:
    return repr(stages[0]) if len(stages) == 1 else f"chain({', '.join(map(repr, stages))})"


def check_order(stages: Sequence[Stage]) -> None:
    for earlier, later in combinations(stages, 2):
        if clash := _clash(earlier.role, later.role) or _clash(later.role, earlier.role):
            raise InputError(f"`{earlier}` and `{later}` cannot share a chain: {clash}; keep one of them")
    for earlier, later in combinations(stages, 2):
        if not earlier.role.may_precede(later.role):
            raise InputError(
                f"`{later}` cannot come after `{earlier}`: {later.role.reason}. Write {show(_sorted(stages))}"
            )


def _clash(one: Role, other: Role) -> str | None:
    if one.sends and other.sends:
        return "each brings the values to the server in its own way"
    if (one is MEAN and other is MEAN) or (one is GATHER and other in (MEAN, SUM)):
        return "each says how the clients' values are combined"
    if one is ROTATE and other is SPARSIFY:
        return "a rotation spreads out the large entries, and is another one by the time a remainder is sent"
    return None


def _sorted(stages: Sequence[Stage]) -> list[Stage]:
    """Moves each stage forward only as far as it must go."""
    done: list[Stage] = []
    for stage in stages:
        blockers = (index for index, other in enumerate(done) if not other.role.may_precede(stage.role))
        done.insert(next(blockers, len(done)), stage)
    return done


def place_for_mean(stages: Sequence[Stage]) -> int | None:
    """Says where the weighted mean goes in a chain that has no rule of its own for combining values."""
    if any(stage.role in _RULES_OF_THEIR_OWN for stage in stages):
        return None
    place = next((index for index, stage in enumerate(stages) if not stage.role.may_precede(MEAN)), len(stages))
    while place and stages[place - 1].role is ROTATE:  # equal on either side, but a pass cheaper before
        place -= 1
    return place
