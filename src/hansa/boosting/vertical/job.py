"""Vertical trees as a job: each party's learner, and all of them together in one process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial

from torch import Tensor

from hansa.boosting.forest import Tensors
from hansa.boosting.settings import Trees
from hansa.boosting.vertical.columns import Columns, Rows, count_columns
from hansa.boosting.vertical.label_holder import LabelHolder
from hansa.boosting.vertical.partner import Partner
from hansa.boosting.vertical.parts import importance, predict
from hansa.boosting.vertical.terms import Terms
from hansa.errors import InputError, require_count
from hansa.learning.history import Record
from hansa.metrics import Task
from hansa.vertical.rounds import Schedule, run_rounds
from hansa.wire.memory import in_memory

TREES = Trees(depth=4, rate=0.2, bins=64)
_TASKS = {"binary": Task("binary", 2), "regression": Task("regression", 0)}

Features = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class JointForest:
    """Every party's part of the trees, by its name. The first party has the labels."""

    parts: Mapping[str, Tensors] = field(repr=False)
    history: Sequence[Record] = field(default=(), repr=False)

    def __call__(self, features: Features) -> Tensor:
        """Gives logits, or numbers in the label's units: [rows, trees a round]. A binary task has one logit."""
        _require_aligned(features, list(self.parts))
        lead = next(iter(self.parts))
        parts = {
            name: partial(predict, lead=lead, part=own, features=features[name]) for name, own in self.parts.items()
        }
        outputs = in_memory(parts)[lead]
        assert outputs is not None
        return outputs

    @property
    def importance(self) -> dict[str, Tensor]:
        """Each feature's share of the gain. A partner divides its total by the number of splits on each feature."""
        _, totals = importance(next(iter(self.parts.values())))
        return {name: importance(own)[0] * totals.get(name, 1.0) for name, own in self.parts.items()}


@dataclass(frozen=True)
class SecureBoost:
    """Boosted trees on columns at several parties. They are the very trees that the joined columns would give.

    `task` is "binary", "regression" or `hansa.metrics.Task("multi", classes)`. The first `complete_secure` rounds use
    the label holder's features alone.
    """

    task: Task | str
    _: KW_ONLY
    trees: Trees = TREES
    complete_secure: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.trees, Trees):
            raise InputError(f"`trees` must be a hansa.boosting.Trees, not {self.trees!r}")
        require_count("complete_secure", self.complete_secure, least=0)
        _ = self._terms(encrypted=False).objective

    def run(
        self,
        features: Features,
        labels: Tensor,
        rounds: int,
        *,
        categorical: Mapping[str, Sequence[int]] | None = None,
        validate: tuple[Features, Tensor] | None = None,
        stop: Callable[[Sequence[Record]], bool] | None = None,
        keep: str = "last",
        on_round: Callable[[Record], object] | None = None,
        protocols: bool = False,
    ) -> JointForest:
        """Trains with all parties in this process. Each has `features` [rows, columns], and the first the `labels`.

        With `protocols`, gradients are really encrypted. Without, the same messages hold plain integers.
        """
        lead, *partners = names = _require_aligned(features)
        categorical = categorical or {}
        if validate:
            _require_aligned(validate[0], names)
        elif keep == "best" or getattr(stop, "watches_validation", False):
            raise InputError("`keep='best'` and `Patience` need rows to score; pass `validate`")
        if strangers := set(categorical) - set(names):
            raise InputError(f"`categorical` names {sorted(strangers)}, but the parties are {names}")

        def learner(name: str) -> LabelHolder | Partner:
            training, validation = (
                Rows(features[name], labels),
                Rows(validate[0][name], validate[1]) if validate else None,
            )
            return self.learner(name, lead, partners, training, validation, categorical.get(name, ()), protocols)

        learners, schedule = {name: learner(name) for name in names}, Schedule(rounds, stop, keep=keep)
        parts = {name: partial(run_rounds, own, lead=lead, schedule=schedule) for name, own in learners.items()}
        history = in_memory(parts | {lead: partial(parts[lead], on_round=on_round)})[lead].history
        return JointForest({name: own.part() for name, own in learners.items()}, history)

    def learner(
        self,
        name: str,
        lead: str,
        partners: Sequence[str],
        training: Rows,
        validation: Rows | None = None,
        categorical: Sequence[int] = (),
        encrypted: bool = True,
    ) -> LabelHolder | Partner:
        """Gives one party's side. Of partners whose splits are equally good, the earlier wins."""
        terms = self._terms(encrypted)
        columns = Columns(training.features, validation.features if validation else None, self.trees.bins, categorical)
        if name != lead:
            return Partner(lead, terms, columns)
        if not isinstance(training.labels, Tensor):
            raise InputError("the labels must be a tensor [rows]")
        return LabelHolder(partners, terms, columns, training.labels, validation.labels if validation else None)

    def _terms(self, encrypted: bool) -> Terms:
        if not isinstance(task := _TASKS.get(str(self.task), self.task), Task):
            raise InputError(f'`task` must be "binary", "regression" or Task("multi", classes), not {self.task!r}')
        return Terms(task, self.trees, self.complete_secure, encrypted)


def _require_aligned(features: Features, names: list[str] | None = None) -> list[str]:
    if not isinstance(features, Mapping) or not features:
        raise InputError("features must be a dict of each party's name and its tensor [rows, columns]")
    if names and set(features) != set(names):
        raise InputError(f"the parties are {names}, but there are features of {list(features)}")
    for own in features.values():
        count_columns(own)
    if len(set((rows := {name: len(own) for name, own in features.items()}).values())) > 1:
        raise InputError(f"all parties need the same rows in the same order, but their numbers of rows are {rows}")
    return list(features)
