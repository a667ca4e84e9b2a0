"""What `import hansa` offers beside the language of computations."""

from hansa import errors
from hansa.core.secrecy import Secure
from hansa.data import partition
from hansa.errors import *  # noqa: F403
from hansa.job import Job
from hansa.learning.evaluation import Evaluation
from hansa.learning.finalizers import ServerOptimizer
from hansa.learning.history import Record
from hansa.learning.run import Run
from hansa.local.training import LocalTraining
from hansa.manifest import Manifest
from hansa.privacy import Ledger, Privacy
from hansa.runtime.coordinator import Coordinator
from hansa.runtime.simulator import Simulator
from hansa.site import Joined, Site
from hansa.wire.identity import Identity, provision

__all__ = ["Evaluation", "Job", "LocalTraining", "Record", "Run", "ServerOptimizer", "Simulator", "partition"]
__all__ += ["Coordinator", "Identity", "Joined", "Manifest", "Site", "provision"]
__all__ += ["Ledger", "Privacy", "Secure"]
__all__ += errors.__all__
