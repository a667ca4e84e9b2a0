"""One pass over a whole batch: each rank runs its pieces, and all learn the outputs and their own gradients."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hansa import randomness
from hansa.errors import InputError
from hansa.parallel import layers, sharding
from hansa.parallel.norms import SharedNorms
from hansa.parallel.pieces import Call, Output, Piece, are_alike, mapped, tensors_in
from hansa.parallel.ranks import AXES, Ranks, own_device
from hansa.parallel.settings import Parallel

# Takes what has been found for a piece, and takes it further.
Finish: TypeAlias = Callable[[Any, Piece], Any]


class Passes:
    """`model` keeps this rank's slices and each layer's mode. Its `working` twin is what runs."""

    def __init__(self, model: nn.Module, parallel: Parallel, ranks: Ranks, mesh: DeviceMesh) -> None:
        self.model, self.parallel, self.ranks, self.device = model, parallel, ranks, own_device(parallel)
        self.groups = {axis: mesh.get_group(axis) for axis in AXES}
        self.working, self.places = sharding.sharded(model, parallel, mesh, self.device)
        self._norms = SharedNorms(self.working, self.groups["data"])
        self._pass: Callable[..., None] = self._at_once
        called = [self.working]
        if parallel.pipeline_stages > 1:
            from hansa.parallel.pipeline import Pipeline  # slow to import

            stages = {name: place.stage for name, place in self.places.items()}
            self._pass = Pipeline(self.working, stages, parallel, mesh["stage"], self.device)
            called = [block for _, block in layers.blocks(self.working)]
        if parallel.backend:
            for part in called:
                part.forward = torch.compile(part.forward, backend=parallel.backend)

    def run(self, call: Call, key: int, finish: Finish, scalar: Finish | None = None) -> tuple[Any, list[Output]]:
        """Gives the first piece's result, for its structure, and the joined tensors.

        `finish` makes a piece's result from the model's outputs. `scalar` makes from that what to differentiate.
        """
        stage, replica = self.groups["stage"], self.groups["data"]
        most = 1 if stage.size() == 1 else self.parallel.micro_batches or 4 * stage.size()
        pieces = call.pieces(replica.size(), most)
        own, results, mean = pieces[replica.rank()], {}, self.parallel.gradients_mean

        def finish_piece(number: int, found: Any) -> Tensor:
            result = finish(mapped(sharding.undivided, found), own[number])
            results[number] = mapped(_reported, result)
            return scalar(result, own[number]) if scalar else torch.zeros(())

        self._norms.counts = own[0].share > 0
        modes = dict(self.model.named_modules())
        for name, layer in self.working.named_modules():
            layer.training = modes.get(name, self.model).training
        key = randomness.derive(key, stage.rank(), replica.rank())  # the ranks of a replica must draw the same masks
        with randomness.borrowed_globals(key, self.device):
            inputs = [call.part(call.tensors, piece, self.device) for piece in own]
            self._pass(call, inputs, finish_piece, backward=scalar is not None)
        found = self._of_replicas([results[number] for number in sorted(results)])
        in_order = [piece for of_replica in pieces for piece in of_replica]
        return found[0], [Output.joined(parts, in_order, mean) for parts in zip(*map(tensors_in, found), strict=True)]

    def gradients(self) -> dict[str, Tensor | None]:
        """Takes this rank's slices of the gradients off the working model, summed over the replicas."""
        gradients: dict[str, Tensor | None] = {name: None for name, _ in self.model.named_parameters()}
        unsummed = {}
        for name in gradients:
            if (held := self.places[name].held) is not None and held.requires_grad:
                found, held.grad = held.grad, None
                if isinstance(found, DTensor) and isinstance(held, DTensor):
                    found = found.redistribute(placements=held.placements)
                gradients[name] = None if found is None else sharding.local(found).to_dense()
                if "data" not in self.places[name].placements:  # FSDP2 has summed the others
                    unsummed[name] = sharding.local(held)
        totals = summed([gradients[name] for name in unsummed], list(unsummed.values()), self.groups["data"])
        return gradients | dict(zip(unsummed, totals, strict=True))

    def _at_once(self, call: Call, inputs: list[list[Tensor]], finish: Any, *, backward: bool) -> None:
        value = finish(0, call.on(self.working, inputs[0]))
        if value.requires_grad:
            value.backward()  # FSDP2 refuses `autograd.grad`

    def _of_replicas(self, own: list[Any]) -> list[Any]:
        """Gives every piece's result. The last stage has them, and alike on all ranks of a replica."""
        last, width = [found for found in self.ranks.collect(own) if found], self.groups["tensor"].size()
        if not tensors_in(last):
            raise InputError("on several devices a model must return tensors, alone or in tuples, dicts or dataclasses")
        for rank, found in enumerate(last):
            if rank % width and not all(map(are_alike, tensors_in(found), tensors_in(last[rank - rank % width]))):
                raise InputError("the ranks of a replica have different outputs; end on `rowwise` or `colwise_whole`")
        return [result for found in last[::width] for result in found]


def summed(own: list[Tensor | None], like: Sequence[Tensor], group: dist.ProcessGroup) -> list[Tensor | None]:
    """Sums gradients. One that no rank has stays None, so that an optimizer leaves its parameter alone."""
    if group.size() == 1 or not own:
        return own
    users = torch.tensor([found is not None for found in own], dtype=torch.int32, device=like[0].device)
    dist.all_reduce(users, group=group)
    totals = [
        (torch.zeros_like(tensor) if found is None else found).contiguous() if is_used else None
        for found, tensor, is_used in zip(own, like, users.tolist(), strict=True)
    ]
    for work in [dist.all_reduce(total, group=group, async_op=True) for total in totals if total is not None]:
        work.wait()
    return totals


def _reported(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):  # an object, such as a cache of attention, would be one piece's alone
        return leaf if isinstance(leaf, int | float | str) else None
    return nn.Parameter(sharding.plain(leaf), requires_grad=False) if sharding.is_weight(leaf) else sharding.plain(leaf)
