"""What all parties agree on."""

from dataclasses import dataclass

from hansa.boosting.objectives import Objective
from hansa.boosting.settings import Trees


@dataclass(frozen=True)
class Terms:
    """The first `complete_secure` rounds use the label holder's features alone."""

    objective: Objective
    trees: Trees
    complete_secure: int
    encrypted: bool

    def is_joint(self, round: int) -> bool:
        return round > self.complete_secure
