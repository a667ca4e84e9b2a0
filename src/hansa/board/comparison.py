"""The federated model beside what each party could have had without it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from hansa import charts
from hansa.board import words
from hansa.board.formats import Score, Scores
from hansa.board.run import StoredRun


@dataclass(frozen=True)
class Pair:
    name: str
    alone: Score
    together: Score
    sign: int  # 1 if higher is better

    @property
    def change(self) -> float | None:
        alone, together = self.alone.number, self.together.number
        return None if alone is None or together is None else together - alone

    @property
    def gain(self) -> float:
        """Is zero where the two scores read the same."""
        is_even = words.number(self.alone.number) == words.number(self.together.number)
        return 0.0 if is_even or self.change is None else self.sign * self.change

    @property
    def is_clear(self) -> bool:
        """Intervals that do not overlap are stronger evidence than a test at 5% asks for."""
        first, second = self.alone.ends, self.together.ends
        return bool(first and second and (first[1] < second[0] or second[1] < first[0]))


@dataclass(frozen=True)
class Comparison:
    """`rows` says which rows both models were scored on."""

    metric: str
    rows: str
    pairs: list[Pair]

    @property
    def defined(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.change is not None]

    def mean(self, side: str) -> float:
        return fmean(getattr(pair, side).number for pair in self.defined)

    @cached_property
    def ticks(self) -> list[float]:
        scores = [score for pair in self.pairs for score in (pair.alone, pair.together) if score.number is not None]
        return charts.ticks_of([end for score in scores for end in (score.number or 0.0, *(score.ends or ()))] or [0])

    def place(self, value: float) -> str:
        return f"{(value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]):.2%}"


def headline_metric(names: Collection[str], task: str | None = None) -> str | None:
    """A metric of the user's own comes before the loss."""
    order = ["accuracy"] * (task == "multi") + [name for name in words.HEADLINES if name != "loss"]
    return next((name for name in (*order, *sorted(names, key="loss".__eq__)) if name in names), None)


def comparisons(run: StoredRun) -> list[Comparison]:
    """The first is the strongest evidence."""
    found = _vertical(run) if run.is_vertical else _horizontal(run)
    return [comparison for comparison in found if comparison and comparison.defined]


def partner_lifts(run: StoredRun) -> Comparison | None:
    """A lone partner's lift is the joint model's over the label holder's."""
    if not (run.outcome and (vertical := run.outcome.vertical)) or len(vertical.partners) < 2:
        return None
    joint = run.scores.get("validation", {})
    return _compared(run, "", {name: (partner.without, joint) for name, partner in vertical.partners.items()})


def _horizontal(run: StoredRun) -> Iterator[Comparison | None]:
    if test := run.scores.get("test"):
        rows = f"the same {words.counted(max(score.rows for score in test.values()), 'test row')}"
        yield _compared(run, rows, {name: (site.alone_on_test, test) for name, site in run.sites.items()})
    rows = "the rows that this site held out" if run.party else "the rows that each site held out"
    yield _compared(run, rows, {name: (site.alone, site.federated) for name, site in run.sites.items()})


def _vertical(run: StoredRun) -> Iterator[Comparison | None]:
    if run.outcome and (vertical := run.outcome.vertical):
        scores = {vertical.label_holder: (vertical.alone, run.scores.get("validation", {}))}
        yield _compared(run, words.counted(vertical.held_out_rows, "held-out row"), scores)


def _compared(run: StoredRun, rows: str, scores: dict[str, tuple[Scores, Scores]]) -> Comparison | None:
    shared = {name for alone, together in scores.values() for name in alone if name in together}
    if not (metric := headline_metric(shared.intersection(words.HEADLINES), run.task)):
        return None
    sign = -1 if metric in words.LOWER_IS_BETTER else 1
    pairs = [Pair(name, a.get(metric, Score()), b.get(metric, Score()), sign) for name, (a, b) in scores.items()]
    return Comparison(metric, rows, pairs)
