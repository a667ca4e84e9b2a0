"""Gradient-boosted trees. `Boosting` trains them on rows at many sites."""

from hansa.boosting.forest import Forest
from hansa.boosting.job import Boosting
from hansa.boosting.settings import Trees

__all__ = ["Boosting", "Forest", "Trees"]
