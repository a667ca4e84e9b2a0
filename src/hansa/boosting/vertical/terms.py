"""What all parties agree on."""

from dataclasses import dataclass

from hansa.boosting.objectives import Objective
from hansa.boosting.settings import Trees
from hansa.metrics import Task


@dataclass(frozen=True)
class Terms:
    """The first `complete_secure` rounds use the label holder's features alone."""

    task: Task
    trees: Trees
    complete_secure: int
    encrypted: bool

    @property
    def objective(self) -> Objective:
        return Objective(self.task)

    def is_joint(self, round: int) -> bool:
        return round > self.complete_secure
