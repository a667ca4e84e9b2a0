"""What a command reports while it runs, and when it is done."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from hansa.learning.history import Record
from hansa.metrics import Score

Scores: TypeAlias = dict[str, Score]


class Reporter(Protocol):
    def notice(self, text: str) -> None: ...

    def progress(self, title: str, rounds: int) -> AbstractContextManager[Callable[[Record], None]]: ...


@dataclass(frozen=True)
class SiteOutcome:
    """Scores on the rows that a site held out, and its lone model's on the test rows."""

    training_rows: int
    held_out_rows: int
    federated: Scores
    alone: Scores
    alone_on_test: Scores


@dataclass(frozen=True)
class Outcome:
    task: str | None
    rounds: int
    model_round: int  # the round whose model was kept
    stopped_early: bool
    loss: float | None
    validation: Scores = field(default_factory=dict)
    test: Scores = field(default_factory=dict)
    sites: dict[str, SiteOutcome] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """`validation` and `test` map a metric to its value. Intervals and counts are under `scores` and `sites`."""
        scores = {name: found for name, found in (("validation", self.validation), ("test", self.test)) if found}
        head = {name: getattr(self, name) for name in ("task", "rounds", "model_round", "stopped_early", "loss")}
        values = {name: {metric: score.value for metric, score in found.items()} for name, found in scores.items()}
        return head | values | {"scores": scores, "sites": self.sites}
