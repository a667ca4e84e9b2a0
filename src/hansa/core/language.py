"""The names with which computations are written. `hansa` offers them all."""

from hansa.core.computation import Computation, computation
from hansa.core.operators import (
    broadcast,
    eval,
    fold,
    gather,
    is_finite,
    map,
    max,
    mean,
    min,
    norm,
    require,
    scale,
    sum,
)
from hansa.core.process import IterativeProcess, MeasuredProcess, Output, process
from hansa.core.state import key, measure, round_number, scope, state, zeros_like
from hansa.core.types import (
    CLIENTS,
    SERVER,
    AtClients,
    AtServer,
    FederatedType,
    FunctionType,
    Rows,
    SequenceType,
    StructType,
    TensorType,
    Type,
    as_type,
)
from hansa.core.value import Value, upcast, value, zip
from hansa.tree import Struct

__all__ = [
    "CLIENTS", "SERVER", "AtClients", "AtServer", "Computation", "FederatedType",
    "FunctionType", "IterativeProcess", "MeasuredProcess", "Output",
    "Rows", "SequenceType", "Struct", "StructType", "TensorType", "Type", "Value", "as_type",
    "broadcast", "computation", "eval", "fold", "gather", "is_finite", "key", "map", "max", "mean", "measure", "min",
    "norm", "process", "require", "round_number", "scale", "scope", "state", "sum", "upcast", "value", "zeros_like",
    "zip",
]  # fmt: skip
