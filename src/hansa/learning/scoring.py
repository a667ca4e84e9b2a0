"""When a run's model is scored, and what follows from the scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hansa.core.cohort import Runtime
from hansa.errors import InputError, require_count
from hansa.learning.history import Criterion, Record


@dataclass(frozen=True)
class Scoring:
    """The arguments of `Job.run` of the same names."""

    validate: Runtime | None
    validate_every: int
    best: str | None
    keep: str
    stop: Callable[[Sequence[Record]], bool] | None

    def __post_init__(self) -> None:
        require_count("validate_every", self.validate_every)
        if self.keep not in ("last", "best"):
            raise InputError(f"`keep` must be 'last' or 'best', not {self.keep!r}")
        if getattr(self.stop, "watches_validation", False) and self.validate is None:
            raise InputError("`Patience` watches validation scores; pass the sites to score as `validate`")
        _ = self._criterion

    @cached_property
    def _criterion(self) -> Criterion | None:
        return Criterion.parse(self.best) if self.best else None

    @property
    def needs_scores(self) -> bool:
        return bool(self.validate is not None or self.best or self.keep == "best")

    @property
    def settings(self) -> dict[str, Any]:
        """What must stay the same for a stored run to go on."""
        validates = self.validate is not None
        return {"validate": validates, "validate_every": int(self.validate_every), "best": self.best, "keep": self.keep}

    def is_due(self, round: int) -> bool:
        return round % self.validate_every == 0

    def cost(self, record: Record) -> float | None:
        """Gives a number that is lower for a better model, or None if the round has no such score."""
        scores = record.validation if self.validate else record.metrics
        criterion = self._criterion or Criterion.among(scores)
        return criterion.cost(scores) if criterion and (self.validate or criterion.metric in scores) else None
