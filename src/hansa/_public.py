"""Everything that `import hansa` offers."""

from hansa import errors
from hansa.aggregate import stage
from hansa.core import language
from hansa.core.language import *  # noqa: F403
from hansa.data import partition
from hansa.errors import *  # noqa: F403
from hansa.job import Job
from hansa.learning.evaluation import Evaluation
from hansa.learning.finalizers import ServerOptimizer
from hansa.learning.history import Record
from hansa.learning.run import Run
from hansa.local.training import LocalTraining
from hansa.runtime.simulator import Simulator

__all__ = ["Evaluation", "Job", "LocalTraining", "Record", "Run", "ServerOptimizer", "Simulator", "partition", "stage"]
__all__ += language.__all__
__all__ += errors.__all__
