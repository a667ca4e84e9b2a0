"""A model that is spread over a party's ranks, and gives for a whole batch what one device would."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from hansa import randomness, tree
from hansa.errors import InputError
from hansa.parallel import layers, planner, shapes, sharding
from hansa.parallel.layouts import Layout
from hansa.parallel.norms import SharedNorms
from hansa.parallel.pieces import Call, Output, Piece
from hansa.parallel.ranks import AXES, Ranks, own_device
from hansa.parallel.settings import Parallel

# Takes the model's outputs for a piece. Gives what to report, and to differentiate if it is a scalar.
Finish: TypeAlias = Callable[[Any, Piece], Any]


class Spread:
    """Every rank makes one, and calls its methods in the same order with the same arguments.

    From then on `model` holds only this rank's slices, as plain tensors under the same names. So an optimizer that
    treats each entry alone steps them as usual, and its state is sharded with them. Call this, never `model`.
    """

    def __init__(self, model: nn.Module, parallel: Parallel) -> None:
        if parallel.mode == "stand_alone":
            raise InputError("stand_alone has nothing to spread; call the model itself, or choose another `mode`")
        self.model, self.ranks, self.device = model, Ranks(parallel), own_device(parallel)
        sharding.agree(model, parallel, self.ranks)
        self.choice = planner.choose(model, parallel) if parallel.mode == "auto_parallel" else None
        self.parallel = parallel = self.choice.parallel if self.choice else parallel
        layers.require_fit(model, parallel, self.ranks.size)
        self.mesh = self.ranks.mesh(self.device, parallel.mesh_shape(self.ranks.size))
        self._groups = {axis: self.mesh.get_group(axis) for axis in AXES}
        self.stage, self._replica, self._tensor_rank = (group.rank() for group in self._groups.values())
        self._working, self.places = sharding.sharded(model, parallel, self.mesh, self.device)
        self._norms = SharedNorms(self._working, self._groups["data"])
        self._pass = self._piped() if parallel.pipeline_stages > 1 else self._at_once
        if parallel.backend:
            for part in (
                dict(layers.blocks(self._working)).values() if parallel.pipeline_stages > 1 else [self._working]
            ):
                part.forward = torch.compile(part.forward, backend=parallel.backend)

    @property
    def description(self) -> str:
        sizes = ", ".join(f"{axis} {size}" for axis, size in zip(AXES, self.mesh.shape, strict=True))
        shards = ", sharded" if self.parallel.enable_parallel_optimizer else ""
        reason = f" ({'; '.join(self.choice.reason.splitlines())})" if self.choice else ""
        return f"{self.ranks.size} ranks: {sizes}{shards}{reason}"

    def enter(self, *loaded: Any) -> list[Tensor]:
        """Makes the whole batch from what each rank has loaded, which `dataset_strategy` describes."""
        own = [sharding.plain(piece) if isinstance(piece, Tensor) else piece for piece in loaded]
        return shapes.whole_batch(self.ranks.collect(own), self.parallel)

    def predict(self, *loaded: Any) -> Any:
        """Gives the whole batch's outputs in evaluation mode, from what each rank has loaded."""
        self.parallel.require_predictable()
        modes = {layer: layer.training for layer in self.model.modules()}
        try:
            self.model.eval()
            return self.outputs(Call(self.enter(*loaded), {}), 0)
        finally:
            for layer, mode in modes.items():
                layer.training = mode

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Gives a whole batch's outputs. Each backward pass through them runs the model again, with the same masks."""
        return self.linked(Call(args, kwargs))[0]

    def linked(self, call: Call) -> tuple[Any, list[Output]]:
        key = self.ranks.share(int(torch.randint(2**62, ())))
        buffers = {name: buffer.clone() for name, buffer in self._working.named_buffers()}
        first, outputs = self._outputs(call, key, lambda found, _: found, backward=False)

        def pull_back(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
            with self._replaying(buffers):
                return self._pulled_back(call, key, outputs, gradients)

        values = [output.value.to(call.tensors[0].device) for output in outputs]
        return _refilled(first, _Linked.apply(pull_back, values, *call.tensors, *self.model.parameters())), outputs

    def outputs(self, call: Call, key: int, finish: Finish = lambda found, _: found) -> Any:
        first, outputs = self._outputs(call, key, finish, backward=False)
        return _refilled(first, [output.value for output in outputs])

    def backward(self, call: Call, key: int, loss: Finish) -> Tensor:
        """Sets the parameters' gradients to those of a loss over the whole batch, and returns that loss."""
        _, [total] = self._outputs(call, key, lambda found, piece: loss(found, piece).reshape(()), backward=True)
        for name, gradient in self._gradients().items():
            self.model.get_parameter(name).grad = gradient
        return total.value

    @property
    def tensors(self) -> dict[str, Tensor]:
        """This rank's slices of the parameters and buffers."""
        return dict(self.model.named_parameters()) | dict(self._working.named_buffers())

    @torch.no_grad()
    def load(self, whole: Mapping[str, Tensor]) -> None:
        """Takes this rank's slices of some whole tensors."""
        tensors = self.tensors
        for name, value in whole.items():
            if value.shape != self.places[name].shape:
                raise InputError(f"`{name}` has the shape {list(value.shape)}, not {list(self.places[name].shape)}")
            if self.places[name].held is not None:
                tensors[name].copy_(self.places[name].cut(value))

    def whole(self, own: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Joins slices on the CPU: the model's, or for each name some that lie alike, such as an optimizer's state."""
        own = self.tensors if own is None else own
        joined = {
            n: tree.map(self.places[n].joined, part) for n, part in own.items() if self.places[n].held is not None
        }
        if self.parallel.pipeline_stages > 1:
            for others in self.ranks.collect({} if self._replica or self._tensor_rank else joined):
                joined |= others
        return {name: joined[name] for name in self.places if name in joined}

    def layout(self, name: str) -> Layout | None:
        """Gives the layout of a tensor within this stage, or None if its slices are uneven or interleaved."""
        held, shape = self.places[name].held, self.places[name].shape
        found = (
            dict(zip(held.device_mesh.mesh_dim_names or (), held.placements, strict=True))
            if isinstance(held, DTensor)
            else {}
        )
        layout = Layout.of(self.mesh.shape[1:], [found.get(axis, Replicate()) for axis in AXES[1:]], len(shape))
        return layout if layout and layout.divides(shape) else None

    def _outputs(self, call: Call, key: int, finish: Finish, *, backward: bool) -> tuple[Any, list[Output]]:
        """Runs this rank's pieces. Gives the first piece's result, for its structure, and the joined tensors."""
        replicas, stages = self._groups["data"].size(), self._groups["stage"].size()
        pieces = call.pieces(replicas, 1 if stages == 1 else self.parallel.micro_batches or 4 * stages)
        own, results, mean = pieces[self._replica], {}, self.parallel.gradients_mean

        def finish_piece(number: int, found: Any) -> Tensor:
            result = finish(tree.map(sharding.undivided, found), own[number])
            results[number] = tree.map(_reported, result)
            return result * own[number].weight(mean=mean) if backward else torch.zeros(())

        self._norms.counts = own[0].share > 0
        modes = dict(self.model.named_modules())
        for name, layer in self._working.named_modules():
            layer.training = modes.get(name, self.model).training
        # Ranks that share a replica's layers must draw the same masks.
        key = randomness.derive(key, self.stage, self._replica)
        with randomness.borrowed_globals(key, self.device), torch.set_grad_enabled(backward):
            inputs = [call.part(call.tensors, piece, self.device) for piece in own]
            self._pass(call, inputs, finish_piece, backward=backward)
        found = self._of_replicas([results[number] for number in sorted(results)])
        by_tensor = zip(*(_tensors(result) for result in found), strict=True)
        return found[0], [Output.joined(parts, [p for own in pieces for p in own], mean) for parts in by_tensor]

    def _of_replicas(self, own: list[Any]) -> list[Any]:
        """Gives every piece's result. The last stage has them, and alike on all ranks of a replica."""
        last, width = [found for found in self.ranks.collect(own) if found], self._groups["tensor"].size()
        for rank, found in enumerate(last):
            pairs = zip(_tensors(found), _tensors(last[rank - rank % width]), strict=True)
            if rank % width and not all(a.shape == b.shape and a.allclose(b, 1e-3, 1e-5, True) for a, b in pairs):
                raise InputError("the ranks of a replica have different outputs; end on `rowwise` or `colwise_whole`")
        return [result for found in last[::width] for result in found]

    def _at_once(self, call: Call, inputs: list[list[Tensor]], finish: Any, *, backward: bool) -> None:
        value = finish(0, call.on(self._working, inputs[0]))
        if value.requires_grad:
            value.backward()  # FSDP2 refuses `autograd.grad`

    def _piped(self) -> Callable[..., None]:
        from hansa.parallel.pipeline import Pipeline

        stages = {name: place.stage for name, place in self.places.items()}
        return Pipeline(self._working, stages, self.parallel, self.mesh["stage"], self.device)

    def _gradients(self) -> dict[str, Tensor | None]:
        """Takes this rank's slices of the gradients off the working model, summed over the replicas."""
        gradients: dict[str, Tensor | None] = {name: None for name, _ in self.model.named_parameters()}
        unsummed = {}
        for name in gradients:
            if (held := self.places[name].held) is not None and held.requires_grad:
                found, held.grad = held.grad, None
                if isinstance(found, DTensor) and isinstance(held, DTensor):
                    found = found.redistribute(placements=held.placements)
                gradients[name] = None if found is None else sharding.local(found)
                if not (isinstance(held, DTensor) and "data" in (held.device_mesh.mesh_dim_names or ())):
                    unsummed[name] = sharding.local(held)
        summed = _summed([gradients[name] for name in unsummed], list(unsummed.values()), self._groups["data"])
        return gradients | dict(zip(unsummed, summed, strict=True))

    def _pulled_back(
        self, call: Call, key: int, outputs: list[Output], gradients: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """Gives the gradients of the inputs and parameters. Pieces are weighed, so no count of ranks scales them."""
        inputs = [tensor.detach().to(self.device).requires_grad_(tensor.requires_grad) for tensor in call.tensors]

        def product(found: Any, piece: Piece) -> Tensor:
            triples = zip(outputs, _tensors(found), gradients, strict=True)
            terms = [output.pulled_back(part, piece, by) for output, part, by in triples if by is not None]
            return torch.stack(terms).sum() / (piece.weight(mean=self.parallel.gradients_mean) or 1)

        self._outputs(Call(*call.with_tensors(inputs), call.rows), key, product, backward=True)
        found = [tensor.grad for tensor in inputs]
        for axis in ("data", "stage"):
            found = _summed(found, inputs, self._groups[axis])
        own = self._gradients()
        return [
            *(None if by is None else by.to(tensor.device) for by, tensor in zip(found, call.tensors, strict=True)),
            *(torch.zeros_like(p) if self.places[n].held is None else own[n] for n, p in self.model.named_parameters()),
        ]

    @contextmanager
    def _replaying(self, buffers: Mapping[str, Tensor]) -> Iterator[None]:
        """Running statistics must count a batch once."""
        now = {name: buffer.clone() for name, buffer in self._working.named_buffers()}
        self._set_buffers(buffers)
        yield
        self._set_buffers(now)

    @torch.no_grad()
    def _set_buffers(self, values: Mapping[str, Tensor]) -> None:
        for name, buffer in self._working.named_buffers():
            buffer.copy_(values[name])


class _Linked(torch.autograd.Function):
    """Puts outputs that the ranks have found together into this rank's autograd graph."""

    @staticmethod
    def forward(context: Any, pull_back: Callable[..., Any], values: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        context.pull_back = pull_back
        context.set_materialize_grads(False)
        return tuple(value.clone() for value in values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.pull_back(gradients)


def _summed(own: list[Tensor | None], like: Sequence[Tensor], group: dist.ProcessGroup) -> list[Tensor | None]:
    """Sums gradients. One that no rank has stays None, so that an optimizer leaves its parameter alone."""
    if group.size() == 1 or not own:
        return own
    dist.all_reduce(
        users := torch.tensor([found is not None for found in own], device=like[0].device).int(), group=group
    )
    totals = [
        (torch.zeros_like(tensor) if found is None else found).contiguous() if is_used else None
        for found, tensor, is_used in zip(own, like, users.tolist(), strict=True)
    ]
    for work in [dist.all_reduce(total, group=group, async_op=True) for total in totals if total is not None]:
        work.wait()
    return totals


def _reported(leaf: Any) -> Any:
    if sharding.is_weight(leaf):
        return nn.Parameter(sharding.plain(leaf), requires_grad=False)
    return sharding.plain(leaf) if isinstance(leaf, Tensor) else leaf


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree.flatten(value) if isinstance(leaf, Tensor)]


def _refilled(template: Any, tensors: Sequence[Tensor]) -> Any:
    given = iter(tensors)
    return tree.pack_as(template, [next(given) if isinstance(x, Tensor) else x for x in tree.flatten(template)])
