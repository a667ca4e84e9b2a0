"""Puts outputs that the ranks have found together into each rank's autograd graph.

Each rank keeps the graph of its own piece behind one node, whose backward pass also sums over the ranks. So
`torch.autograd.grad` works in every mode, and the gradients of inputs have the scale that one device would give.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hansa.parallel.passes import Finish, Passes, summed
from hansa.parallel.pieces import Call, Output, Piece, refilled, tensors_in

# Takes a function from a piece's result to a scalar, and adds its gradients to those of inputs and parameters.
Backward: TypeAlias = Callable[[Finish], None]
State: TypeAlias = tuple[list[bool], dict[str, Tensor]]  # the layers' modes, and the buffers


def linked(passes: Passes, call: Call, key: int, finish: Finish) -> tuple[Any, list[Output]]:
    inputs = [tensor.detach().to(passes.device).requires_grad_(tensor.requires_grad) for tensor in call.tensors]
    forward = _forward_twice if passes.parallel.pipeline_stages > 1 else _forward_once
    first, outputs, backward = forward(passes, Call(*call.with_tensors(inputs), call.rows), key, finish)

    def pull_back(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        def product(result: Any, piece: Piece) -> Tensor:
            triples = zip(outputs, tensors_in(result), gradients, strict=True)
            return torch.stack([out.pulled_back(part, piece, by) for out, part, by in triples if by is not None]).sum()

        with torch.enable_grad():
            backward(product)
        return [*_of_inputs(passes, inputs, call.tensors), *_of_parameters(passes)]

    values = [output.value.to(call.tensors[0].device) for output in outputs]
    return refilled(first, _Linked.apply(pull_back, values, *call.tensors, *passes.model.parameters())), outputs


def _forward_once(passes: Passes, call: Call, key: int, finish: Finish) -> tuple[Any, list[Output], Backward]:
    own: list[Any] = []

    def keep(found: Any, piece: Piece) -> Any:
        own[:] = finish(found, piece), piece
        return own[0]

    def backward(scalar: Finish) -> None:
        if (value := scalar(*own)).requires_grad:
            # FSDP2 refuses `autograd.grad`. The graph is kept just if the pass that has come to this one keeps its own.
            value.backward(retain_graph=torch._C._autograd._get_current_graph_task_keep_graph())

    return *passes.run(call, key, keep), backward


def _forward_twice(passes: Passes, call: Call, key: int, finish: Finish) -> tuple[Any, list[Output], Backward]:
    """A pipeline's schedule cannot pause before its backward passes, so they run the model again, as it was."""
    before = _state(passes)

    def backward(scalar: Finish) -> None:
        with _rewound(passes, before):
            passes.run(call, key, lambda found, piece: scalar(finish(found, piece), piece), lambda value, _: value)

    with torch.no_grad():
        return *passes.run(call, key, finish), backward


def _of_inputs(passes: Passes, inputs: Sequence[Tensor], given: Sequence[Tensor]) -> list[Tensor | None]:
    found = [tensor.grad for tensor in inputs]
    for tensor in inputs:
        tensor.grad = None
    for axis in ("data", "stage"):
        found = summed(found, inputs, passes.groups[axis])
    return [None if by is None else by.to(tensor.device) for by, tensor in zip(found, given, strict=True)]


def _of_parameters(passes: Passes) -> list[Tensor | None]:
    own, places = passes.gradients(), passes.places
    return [torch.zeros_like(p) if places[n].held is None else own[n] for n, p in passes.model.named_parameters()]


def _state(passes: Passes) -> State:
    buffers = {name: buffer.clone() for name, buffer in passes.working.named_buffers()}
    return [layer.training for layer in passes.model.modules()], buffers


@contextmanager
def _rewound(passes: Passes, before: State) -> Iterator[None]:
    def restore(modes: list[bool], buffers: dict[str, Tensor]) -> None:
        for layer, mode in zip(passes.model.modules(), modes, strict=True):
            layer.training = mode
        for name, buffer in passes.working.named_buffers():
            buffer.data = buffers[name].clone()

    now = _state(passes)
    restore(*before)
    yield
    restore(*now)


class _Linked(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pull_back: Callable[..., Any], values: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        context.pull_back = pull_back
        context.set_materialize_grads(False)
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.pull_back(gradients)
