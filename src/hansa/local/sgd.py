"""`torch.optim.SGD` as a formula. With any settings its weights are a linear function of the gradients."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np
import torch
from numpy.typing import NDArray

from hansa.local import optimizers
from hansa.local.optimizers import MakeOptimizer, Weights


@dataclass(frozen=True)
class Sgd:
    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: float = False
    weight_decay: float = 0.0
    maximize: float = False

    @staticmethod
    def by_parameter(make: MakeOptimizer, weights: Weights) -> dict[str, Sgd]:
        """Is empty for any other optimizer."""
        if (rate := optimizers.sgd_rate(make, weights)) is not None:
            return dict.fromkeys(weights, Sgd(rate))
        parameters = {torch.nn.Parameter(weight): name for name, weight in weights.items()}
        optimizer = make(list(parameters))
        if type(optimizer) is not torch.optim.SGD or optimizers.has_hooks(optimizer):
            return {}
        return {
            parameters[parameter]: Sgd(*(float(group[setting.name]) for setting in fields(Sgd)))
            for group in optimizer.param_groups
            for parameter in group["params"]
        }

    @property
    def is_plain(self) -> bool:
        return self == Sgd(self.lr)

    def path(self, steps: int, pull: float) -> NDArray[np.float64]:
        """Row t gives the weights after t steps, as multiples of the initial weights and of each step's gradient.

        `pull` is the proximal term's factor.
        """
        start, *gradients = np.eye(steps + 1)
        path, velocity = [start], None
        for gradient in gradients:
            step = (gradient + pull * (path[-1] - start)) * (-1 if self.maximize else 1) + self.weight_decay * path[-1]
            if self.momentum:
                velocity = step if velocity is None else self.momentum * velocity + (1 - self.dampening) * step
                step = step + self.momentum * velocity if self.nesterov else velocity
            path.append(path[-1] - self.lr * step)
        return np.stack(path)
