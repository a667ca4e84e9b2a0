"""The names with which computations are written. `hansa` offers them all."""

from hansa.core.computation import Computation, computation
from hansa.core.operators import (
    broadcast,
    client_number,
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
from hansa.core.secrecy import Secure
from hansa.core.secure import SimulatedSecureSumWarning, secure_modular_sum, secure_sum, secure_sum_bitwidth
from hansa.core.selection import secure_select, select
from hansa.core.sequences import sequence_map, sequence_reduce, sequence_sum
from hansa.core.state import key, measure, round_number, scope, state, zeros_like
from hansa.core.types import (
    CLIENTS,
    SERVER,
    AtClients,
    AtServer,
    FederatedType,
    FunctionType,
    OpaqueType,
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
    "CLIENTS", "SERVER", "AtClients", "AtServer", "Computation", "FederatedType", "FunctionType", "IterativeProcess",
    "MeasuredProcess", "OpaqueType", "Output", "Rows", "Secure", "SequenceType", "SimulatedSecureSumWarning",
    "Struct", "StructType", "TensorType", "Type", "Value",
    "as_type", "broadcast", "client_number", "computation", "eval", "fold", "gather", "is_finite", "key", "map", "max",
    "mean", "measure", "min", "norm", "process", "require", "round_number", "scale", "scope",
    "secure_modular_sum", "secure_select", "secure_sum", "secure_sum_bitwidth", "select",
    "sequence_map", "sequence_reduce", "sequence_sum", "state", "sum", "upcast", "value", "zeros_like", "zip",
]  # fmt: skip
