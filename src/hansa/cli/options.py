"""Options that several commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from hansa.errors import InputError

if TYPE_CHECKING:
    from hansa.launch.job_file import TableFile

Repeatable = Annotated[list[str] | None, Parameter(consume_multiple=False)]


@Parameter(name="*", group="Reading files")
@dataclass(frozen=True, kw_only=True)
class Reading:
    """How files are read, where they do not say.

    Args:
        encoding: Of text files that are not UTF-8, such as cp1252.
        sheet: The sheet of a workbook.
        decimal: The decimal mark, if 1,234 could be read either way.
        dates: Whether day or month comes first, if 01/02/2024 could be read either way.
    """

    encoding: str | None = None
    sheet: str | None = None
    decimal: Literal[",", "."] | None = None
    dates: Literal["dmy", "mdy"] | None = None

    def of(self, file: Path) -> "TableFile":
        from hansa.launch.job_file import TableFile

        return TableFile(file=str(file), **asdict(self))


AS_WRITTEN = Reading()


@Parameter(name="*", group="The job")
@dataclass(frozen=True, kw_only=True)
class TableJob:
    """What to learn from tables.

    Args:
        label: The column to predict.
        id: The column that names a row. It is copied to scores, and not learned from.
        ignore: A column to leave out. May be repeated.
        use: A column to learn from although it looks like an id or free text. May be repeated.
        positive: The positive class of a binary task. By default it is the last in sorted order.
        task: By default it is inferred from the label.
        model: mlp, linear, trees, or your own as module:name. By default it is mlp, or linear with --epsilon.
        rounds: Run exactly this many rounds.
        seed: Decides the initial model, the batches and the rows held out. By default it is 0.
        secure: Let the coordinator see only sums over the sites, never one site's values.
        epsilon: Train with differential privacy for each row, within this budget.
        delta: The budget's delta. By default it is 1e-6.
    """

    label: str
    id: str | None = None
    ignore: Repeatable = None
    use: Repeatable = None
    positive: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    task: Literal["binary", "multi", "regression"] | None = None
    model: str | None = None
    rounds: int | None = None
    seed: int | None = None
    secure: bool = False
    epsilon: float | None = None
    delta: float | None = None

    def settings(self, reading: Reading = AS_WRITTEN) -> dict[str, Any]:
        """Gives the keys of a job file."""
        if self.delta is not None and self.epsilon is None:
            raise InputError("--delta is part of a privacy budget; give --epsilon too")
        table = {"label": self.label, "id": self.id, "ignore": self.ignore or [], "use": self.use or []}
        settings = {key: getattr(self, key) for key in ("task", "model", "rounds", "seed", "secure")}
        privacy = None if self.epsilon is None else {"epsilon": self.epsilon, "delta": self.delta}
        return settings | {"table": table | {"positive": self.positive} | asdict(reading), "privacy": privacy}


@Parameter(name="*", group="The job")
@dataclass(frozen=True, kw_only=True)
class VerticalJob:
    """What to learn from the parties' tables.

    Args:
        label: The first party's column to predict.
        id: The column by which rows are matched. If the parties call it differently, give it once for each.
        ignore: A column to leave out, at whichever party has it. May be repeated.
        use: A column to learn from although it looks like an id or free text. May be repeated.
        positive: The positive class of a binary task. By default it is the last in sorted order.
        task: By default it is inferred from the label.
        model: By default it is mlp.
        rounds: Run exactly this many rounds: passes over the rows, or rounds of boosting.
        seed: Decides the initial model, the batches and the rows held out. By default it is 0.
        label_epsilon: Randomise a network's training labels once, with this differential privacy.
    """

    label: str
    id: Annotated[list[str], Parameter(consume_multiple=False)]
    ignore: Repeatable = None
    use: Repeatable = None
    positive: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None
    task: Literal["binary", "multi", "regression"] | None = None
    model: Literal["mlp", "linear", "trees"] | None = None
    rounds: int | None = None
    seed: int | None = None
    label_epsilon: float | None = None

    def settings(self, parties: list[str], reading: Reading = AS_WRITTEN) -> dict[str, Any]:
        """Gives the keys of a job file."""
        if len(parties) < 2:
            raise InputError("a vertical job needs two parties at least: the label holder first, and then a partner")
        if len(self.id) not in (1, len(parties)):
            raise InputError(f"give --id once, or once for each of the {len(parties)} parties")
        table = {"label": self.label, "id": self.id[0], "ignore": self.ignore or [], "use": self.use or []}
        ids = {party: id for party, id in zip(parties, self.id, strict=False) if id != self.id[0]}
        settings = {key: getattr(self, key) for key in ("task", "model", "rounds", "seed")}
        vertical = {"parties": parties, "ids": ids, "label_epsilon": self.label_epsilon}
        return settings | {"table": table | {"positive": self.positive} | asdict(reading), "vertical": vertical}
