"""Types, processes and their contracts, the forms of a round, and programs. The language itself is in `hansa`."""

from hansa.core.broadcast_form import BroadcastForm
from hansa.core.cohort import PerClient
from hansa.core.composition import chained, compose, side_by_side
from hansa.core.computation import Computation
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
from hansa.core.process import (
    InitializeTakesArgumentsError,
    IterativeProcess,
    MeasuredProcess,
    NotMeasuredOutputError,
    Output,
    StateNotAssignableError,
)
from hansa.core.programs import Program
from hansa.core.references import Reference, materialize, resolve
from hansa.core.types import (
    FederatedType,
    FunctionType,
    OpaqueType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    as_type,
)
from hansa.core.value import Value

__all__ = [
    "AggregationProcess", "ArgumentCountError", "BroadcastForm", "ClientDataError", "ClientResult", "ClientResultError",
    "ClientWorkProcess", "Computation", "DistributionProcess", "EstimateNotAssignableError", "EstimationProcess",
    "FederatedType", "FinalizerProcess", "FinalizerResultError", "FormError", "FunctionType", "GetterError",
    "InitializeTakesArgumentsError", "IterativeProcess", "LearningOutput", "LearningOutputError", "LearningProcess",
    "MapReduceForm", "MeasuredProcess", "MisplacedError", "NotMeasuredOutputError", "OpaqueType", "Output", "PerClient",
    "Program", "Reference", "SequenceType", "SetterError", "StateNotAssignableError", "StructType", "TensorType",
    "Type", "UnplacedError", "Value", "WithdrawnError",
    "as_type", "chained", "compose", "materialize", "resolve", "side_by_side",
]  # fmt: skip
