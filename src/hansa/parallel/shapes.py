"""From the pieces of a batch that devices load to the whole batch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hansa.errors import InputError
from hansa.parallel.layouts import block_at
from hansa.parallel.settings import Factors, Parallel


def needs_expansion(parallel: Parallel) -> bool:
    """Says whether a model in an auto mode takes more than one device loads."""
    return parallel.is_auto and parallel.strategy != "full_batch"


def full_shapes(shapes: Sequence[Sequence[int]], parallel: Parallel) -> list[tuple[int, ...]]:
    """Gives the shapes of the whole batch, of which each device of a stage has these.

    >>> full_shapes([(32, 3), ()], Parallel(mode="semi_auto_parallel", device_num=8))
    [(256, 3), ()]
    """
    pairs = zip(shapes, _factors(shapes, parallel), strict=True)
    return [tuple(size * by for size, by in zip(shape, factors, strict=True)) for shape, factors in pairs]


def full_tensors(inputs: Any, parallel: Parallel, loss_scale: float = 0) -> tuple[Tensor, ...]:
    """Places this rank's piece of each input among zeros. Nothing is communicated. A `loss_scale` is appended."""
    pieces = [_as_tensor(piece) for piece in (inputs if isinstance(inputs, tuple | list) else [inputs])]
    shapes = [piece.shape for piece in pieces]
    full = [piece.new_zeros(shape) for piece, shape in zip(pieces, full_shapes(shapes, parallel), strict=True)]
    for whole, piece, factors in zip(full, pieces, _factors(shapes, parallel), strict=True):
        whole[_block(parallel.rank, piece.shape, factors)] = piece
    return (*full, torch.tensor(loss_scale, dtype=torch.float32)) if loss_scale else tuple(full)


def whole_batch(loaded: Sequence[Sequence[Any]], parallel: Parallel) -> list[Tensor]:
    """Joins what every rank has loaded. Ranks that take rows may have different numbers of them."""
    by_rank = [[_as_tensor(piece) for piece in pieces] for pieces in loaded]
    if len(set(map(len, by_rank))) > 1:
        raise InputError("the ranks have loaded different numbers of inputs")
    wholes = []
    for number, factors in enumerate(_factors([piece.shape for piece in by_rank[0]], parallel)):
        pieces, count = [own[number] for own in by_rank], math.prod(factors)
        if differing := [rank for rank, piece in enumerate(pieces) if not _equal(piece, pieces[rank % count])]:
            raise InputError(f"ranks {differing[0] % count} and {differing[0]} must load the same input {number}")
        wholes.append(_pasted(pieces[:count], factors))
    return wholes


def _pasted(pieces: Sequence[Tensor], factors: Sequence[int], dimension: int = 0) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]
    step = len(pieces) // factors[dimension]
    parts = [_pasted(pieces[start : start + step], factors, dimension + 1) for start in range(0, len(pieces), step)]
    return torch.cat(parts, dimension)


def _factors(shapes: Sequence[Sequence[int]], parallel: Parallel) -> Factors:
    in_stage = math.prod(parallel.mesh_shape(parallel.devices)[1:])
    if isinstance(strategy := parallel.strategy, str):
        rows = 1 if strategy == "full_batch" else in_stage
        return tuple((rows, *[1] * len(shape))[: len(shape)] for shape in shapes)
    if (dimensions := list(map(len, shapes))) != list(map(len, strategy)):
        raise InputError(f"`dataset_strategy` is {strategy}, but the inputs have {dimensions} dimensions")
    if any(in_stage % math.prod(factors) for factors in strategy):
        raise InputError(f"the pieces of `dataset_strategy` {strategy} cannot be shared out among {in_stage} devices")
    return strategy


def _block(rank: int, shape: Sequence[int], factors: Sequence[int]) -> tuple[slice, ...]:
    return block_at([int(at) for at in np.unravel_index(rank % math.prod(factors), factors)], shape)


def _equal(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.shape == second.shape and bool(first.isclose(second, 0, 0, True).all()))


def _as_tensor(piece: Any) -> Tensor:
    if not isinstance(piece, Tensor | np.ndarray):
        raise InputError(f"an input must be a tensor or a NumPy array, not a {type(piece).__name__}")
    return torch.as_tensor(piece)
