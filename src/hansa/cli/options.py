"""Options that several commands share."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from hansa.errors import InputError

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
        model: mlp, linear, or your own as module:name. By default it is mlp, or linear with --epsilon.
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
