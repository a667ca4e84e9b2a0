"""Several devices inside one party, on torch.distributed. The modules here are internal."""

from hansa.parallel.leading import RankError, lead
from hansa.parallel.settings import Parallel

__all__ = ["Parallel", "RankError", "lead"]
