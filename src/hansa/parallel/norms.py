"""BatchNorm over the rows of all replicas. PyTorch's own SyncBatchNorm runs only on a GPU."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


class SharedNorms:
    """While `counts` is false, this replica's rows are stand-ins, and add nothing to the statistics."""

    def __init__(self, model: nn.Module, replicas: dist.ProcessGroup) -> None:
        self._replicas, self.counts = replicas, True
        for layer in model.modules():
            if type(layer).forward is _BatchNorm.forward and replicas.size() > 1:
                layer.forward = partial(self._forward, layer)

    def _forward(self, layer: Any, x: Tensor) -> Tensor:
        if not layer.training and layer.running_mean is not None:
            return _BatchNorm.forward(layer, x)
        values = x.movedim(1, -1).to(torch.promote_types(x.dtype, torch.float32))
        rows = values.reshape(-1, x.shape[1])
        if (count := int(self._total(torch.tensor(len(rows), device=x.device)))) < 2:
            raise ValueError("Expected more than 1 value per channel when training")
        mean = self._total(rows.sum(0)) / count
        variance = self._total((rows - mean).square().sum(0)) / count
        if layer.training and layer.track_running_stats:
            _track(layer, mean, variance * count / (count - 1))
        values = (values - mean) * (variance + layer.eps).rsqrt()
        values = values if layer.weight is None else values * layer.weight
        return (values if layer.bias is None else values + layer.bias).movedim(-1, 1).to(x.dtype).contiguous()

    def _total(self, own: Tensor) -> Tensor:
        return _Total.apply(own * int(self.counts), self._replicas)


@torch.no_grad()
def _track(layer: Any, mean: Tensor, variance: Tensor) -> None:
    layer.num_batches_tracked += 1
    rate = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
    for running, found in ((layer.running_mean, mean), (layer.running_var, variance)):
        running.lerp_(found.to(running), rate)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        dist.all_reduce(total := own.clone(memory_format=torch.contiguous_format), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, context.group), None
