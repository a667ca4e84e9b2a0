"""Puts outputs that the ranks have found together into each rank's autograd graph.

A backward pass runs the model again, with the same masks. So `torch.autograd.grad` works in every mode, as often as
it is called, and no activations are kept while a party waits for another.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hansa.parallel.passes import Finish, Passes, summed
from hansa.parallel.pieces import Call, Output, Piece, refilled, tensors_in


def linked(passes: Passes, call: Call, key: int, finish: Finish) -> tuple[Any, list[Output]]:
    before = _buffers(passes)
    first, outputs = passes.run(call, key, finish, backward=False)

    def pull_back(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        def product(found: Any, piece: Piece) -> Tensor:
            triples = zip(outputs, tensors_in(finish(found, piece)), gradients, strict=True)
            terms = [output.pulled_back(part, piece, by) for output, part, by in triples if by is not None]
            # Each term is weighed already, so the weight that the pass gives a piece is undone.
            return torch.stack(terms).sum() / (piece.weight(mean=passes.parallel.gradients_mean) or 1)

        after = _buffers(passes)
        _set_buffers(passes, before)
        found = _gradients_of(product, passes, call, key)
        _set_buffers(passes, after)  # running statistics must count a batch once
        return found

    values = [output.value.to(call.tensors[0].device) for output in outputs]
    return refilled(first, _Linked.apply(pull_back, values, *call.tensors, *passes.model.parameters())), outputs


def _gradients_of(scalar: Finish, passes: Passes, call: Call, key: int) -> list[Tensor | None]:
    """Gives those of the whole inputs, and of this rank's slices of the parameters."""
    inputs = [tensor.detach().to(passes.device).requires_grad_(tensor.requires_grad) for tensor in call.tensors]
    passes.run(Call(*call.with_tensors(inputs), call.rows), key, scalar, backward=True)
    found = [tensor.grad for tensor in inputs]
    for axis in ("data", "stage"):
        found = summed(found, inputs, passes.groups[axis])
    own, places = passes.gradients(), passes.places
    return [
        *(None if by is None else by.to(tensor.device) for by, tensor in zip(found, call.tensors, strict=True)),
        *(
            torch.zeros_like(p) if places[name].held is None else own[name]
            for name, p in passes.model.named_parameters()
        ),
    ]


def _buffers(passes: Passes) -> dict[str, Tensor]:
    return {name: buffer.clone() for name, buffer in passes.working.named_buffers()}


def _set_buffers(passes: Passes, values: Mapping[str, Tensor]) -> None:
    for name, buffer in passes.working.named_buffers():
        buffer.data = values[name].clone()


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pull_back: Callable[..., Any], values: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        context.pull_back = pull_back
        context.set_materialize_grads(False)
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.pull_back(gradients)
