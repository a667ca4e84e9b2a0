"""Checks what a partitioner is given, and finds its rows' labels or column."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from hansa.errors import InputError

Data: TypeAlias = Any  # a tuple of tensors, or a map-style Dataset


def checked(data: Data) -> Data:
    """Returns a tuple of equally long tensors or a Dataset, with at least one row."""
    is_array_list = isinstance(data, list) and all(isinstance(part, Tensor | np.ndarray) for part in data)
    if isinstance(data, tuple) or is_array_list:
        data = tuple(_as_tensor(part) for part in data)
        if len(set(lengths := [len(tensor) for tensor in data])) > 1:
            raise InputError(f"the tensors of `data` must have the same number of rows, not {lengths}")
    elif not _is_map_style(data):
        raise InputError(f"`data` must be a tuple such as (x, y) or a map-style Dataset, not {type(data).__name__}")
    if len(data) == 0 or count_rows(data) == 0:
        raise InputError("`data` has no rows")
    return data


def count_rows(data: Data) -> int:
    return len(data[0] if isinstance(data, tuple) else data)


def classes_of(data: Data, labels: Any) -> NDArray[np.int64]:
    """Numbers each row's class, in the labels' sorted order."""
    values = _one_a_row("labels", _default_labels(data) if labels is None else labels, count_rows(data))
    if values.dtype.kind == "f" and len(odd := values[np.isinf(values) | (values != values.round())]):
        raise InputError(f"the label {odd[0]!s} is not a class; bin continuous targets and pass them as `labels`")
    return np.unique(values, return_inverse=True)[1]


def column_of(data: Data, column: Any) -> NDArray[Any]:
    if isinstance(column, int | np.integer) and not isinstance(column, bool):
        column = _feature(data, int(column))
    return _one_a_row("column", column, count_rows(data))


def _is_map_style(data: Data) -> bool:
    if isinstance(data, Tensor | np.ndarray | Mapping | str | IterableDataset):
        return False
    return hasattr(data, "__len__") and hasattr(data, "__getitem__")


def _as_tensor(part: Any) -> Tensor:
    if isinstance(part, np.ndarray) and part.dtype.kind in "biufc":
        part = torch.from_numpy(
            np.require(part, requirements=["C", "W"])
        )  # PyTorch refuses reversed and read-only arrays
    if not isinstance(part, Tensor) or part.ndim == 0:
        found = f"{part.dtype} of shape {tuple(part.shape)}" if hasattr(part, "dtype") else type(part).__name__
        raise InputError(f"each part of `data` must be a numeric tensor or array with one row an example, not {found}")
    return part


def _default_labels(data: Data) -> Any:
    """Looks where labels are usually kept before it resorts to loading every item."""
    if isinstance(data, tuple):
        return data[-1]
    if hasattr(data, "targets"):
        return data.targets
    if hasattr(data, "tensors"):
        return data.tensors[-1]
    if type(data) is Subset:
        return _as_array(_default_labels(data.dataset))[np.asarray(data.indices)]
    if not isinstance(data[0], tuple | list):
        raise InputError(f"the Dataset's items are {type(data[0]).__name__}, not (x, y) pairs; pass `labels`")
    return [data[row][-1] for row in range(len(data))]


def _feature(data: Data, index: int) -> Any:
    if isinstance(data, tuple):
        _require_column(data[0][0], index)
        return data[0][:, index]
    items = (data[row] for row in range(len(data)))
    features = (item[0] if isinstance(item, tuple | list) else item for item in items)
    return [_require_column(row, index)[index] for row in features]


def _require_column(row: Any, index: int) -> Any:
    if len(shape := tuple(np.shape(row))) != 1 or not -shape[0] <= index < shape[0]:
        raise InputError(f"rows of shape {shape} have no column {index}; pass a valid index, or one value a row")
    return row


def _as_array(values: Any) -> NDArray[Any]:
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, list | tuple):
        # As objects, or NumPy would turn a NaN among strings into the string "nan".
        return np.array([_as_array(value)[()] if isinstance(value, Tensor) else value for value in values], object)
    return np.asarray(values)


def _one_a_row(name: str, given: Any, rows: int) -> NDArray[Any]:
    values = _as_array(given)
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(f"`{name}` must have one value for each of the {rows} rows, not shape {values.shape}")
    values = values.reshape(rows)
    if values.dtype == object:
        values = _from_objects(name, values)
    _require_present(name, values != values)
    return values


def _from_objects(name: str, values: NDArray[Any]) -> NDArray[Any]:
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, values))):
        raise InputError(f"`{name}` must have one value a row, not a sequence a row")
    _require_present(name, np.array([value is None or value != value for value in values]))
    return np.array(values.tolist())


def _require_present(name: str, missing: NDArray[np.bool_]) -> None:
    if missing.any():
        raise InputError(f"`{name}` is missing (NaN or None) in row {missing.argmax()}; fill in or drop such rows")
