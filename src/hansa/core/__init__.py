"""The language of federated computations, and its compilation to exchanges.

`hansa` offers the language itself. Here are the contracts between processes, the forms of a round, and programs.
The modules of this package are internal.
"""

from hansa.core.broadcast_form import BroadcastForm
from hansa.core.cohort import PerClient
from hansa.core.composition import chained, compose, side_by_side
from hansa.core.contracts import (
    AggregationProcess,
    ArgumentCountError,
    ClientDataError,
    ClientResult,
    ClientResultError,
    ClientWorkProcess,
    DistributionProcess,
    EstimateNotAssignableError,
    EstimationProcess,
    FinalizerProcess,
    FinalizerResultError,
    GetterError,
    LearningOutput,
    LearningOutputError,
    LearningProcess,
    MisplacedError,
    SetterError,
    UnplacedError,
)
from hansa.core.forms import FormError
from hansa.core.graph import WithdrawnError
from hansa.core.map_reduce import MapReduceForm
from hansa.core.process import InitializeTakesArgumentsError, NotMeasuredOutputError, StateNotAssignableError
from hansa.core.programs import Program
from hansa.core.references import Reference, materialize, resolve

__all__ = [
    "AggregationProcess", "ArgumentCountError", "BroadcastForm", "ClientDataError", "ClientResult", "ClientResultError",
    "ClientWorkProcess", "DistributionProcess", "EstimateNotAssignableError", "EstimationProcess", "FinalizerProcess",
    "FinalizerResultError", "FormError", "GetterError", "InitializeTakesArgumentsError", "LearningOutput",
    "LearningOutputError", "LearningProcess", "MapReduceForm", "MisplacedError", "NotMeasuredOutputError", "PerClient",
    "Program", "Reference", "SetterError", "StateNotAssignableError", "UnplacedError", "WithdrawnError",
    "chained", "compose", "materialize", "resolve", "side_by_side",
]  # fmt: skip
