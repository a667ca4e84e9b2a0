"""How trees are grown."""

from dataclasses import dataclass

from hansa.errors import InputError, require_between, require_count

MOST_DEPTH = 10
MOST_BINS = 1024

ROUNDS, PATIENCE = 500, 20  # by default: at most so many rounds, and so many in a row without a gain
BLIND_ROUNDS = 100  # with no rows held out to say when to stop


@dataclass(frozen=True, kw_only=True)
class Trees:
    """The settings of gradient boosting (Chen and Guestrin, 2016). A round adds a tree, or one for each class.

    `rate` scales each leaf, and `l1` and `l2` penalise it. A split must gain more than `least_gain`, and leave
    `least_rows` rows and a hessian of `least_hessian` on each side. A feature has at most `bins` ranges of values.
    """

    depth: int = 4
    rate: float = 0.1
    bins: int = 64
    l1: float = 0.0
    l2: float = 1.0
    least_gain: float = 1e-3
    least_rows: int = 10
    least_hessian: float = 1e-3

    def __post_init__(self) -> None:
        for name, least, most in (("depth", 1, MOST_DEPTH), ("bins", 2, MOST_BINS)):
            require_count(name, getattr(self, name), least)
            if getattr(self, name) > most:
                raise InputError(f"`{name}` can be at most {most}, not {getattr(self, name)}")
        require_count("least_rows", self.least_rows)
        require_between("rate", self.rate, 0, 1, ends="(]")
        for name in ("l1", "l2", "least_gain", "least_hessian"):
            require_between(name, getattr(self, name), 0)
