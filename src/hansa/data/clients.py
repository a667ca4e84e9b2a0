"""What can be told about one client's data from the outside."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from hansa import tree
from hansa.errors import InputError


def as_tensors(data: Any) -> Any | None:
    """Views data as a container of tensors with one row an example, or gives None if it is anything else."""
    if type(data) is tuple and len(data) == 2 and type(data[0]) is type(data[1]) is Tensor:
        inputs, labels = data[0].shape, data[1].shape
        if inputs and labels and inputs[0] == labels[0]:
            return data  # the usual case, without the cost of walking a tree
    if type(data) is TensorDataset:
        return data.tensors
    if type(data) is Subset and type(data.dataset) is TensorDataset:
        return data.dataset[torch.as_tensor(data.indices, dtype=torch.int64)]
    if not _holds_arrays(data):
        return None
    tensors = tree.map(torch.as_tensor, data)
    if len(set(rows := [len(leaf) for leaf in tree.flatten(tensors)])) > 1:
        raise InputError(f"its tensors have {' and '.join(map(str, rows))} rows; each needs one row an example")
    return tensors


def _holds_arrays(data: Any) -> bool:
    # A list of pairs is a dataset of examples, so only a list's own elements are looked at.
    parts = data if isinstance(data, list) else tree.flatten(data)
    return bool(parts) and all(isinstance(part, Tensor | np.ndarray) and part.ndim for part in parts)


def count_examples(data: Any) -> int | None:
    """Counts a client's examples without reading them, or gives None if that cannot be done."""
    if isinstance(data, DataLoader):
        return count_examples(data.dataset if isinstance(data.dataset, IterableDataset) else _drawn_from(data))
    if isinstance(data, tuple | Mapping) or _holds_arrays(data):
        arrays = (leaf for leaf in tree.flatten(data) if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim)
        return next((len(array) for array in arrays), None)
    return len(data) if isinstance(data, Sized) and not isinstance(data, str | bytes) else None


def _drawn_from(loader: DataLoader[Any]) -> Any:
    """Loaders often share one dataset, and give each client a sampler of its own."""
    return loader.sampler if loader.batch_size else loader.dataset


def count_bytes(data: Any) -> int:
    """Measures the tensors that a client's data holds. A dataset that loads its examples on demand holds none."""
    if type(data) is Subset and len(data.dataset):  # type: ignore[arg-type]
        return count_bytes(data.dataset) * len(data) // len(data.dataset)  # type: ignore[arg-type]
    leaves = data.tensors if type(data) is TensorDataset else tree.flatten(data)
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor | np.ndarray))
