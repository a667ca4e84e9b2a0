"""The default training for a table.

Each round, every site sends the gradient of one batch, and the server takes one Adam step. That is minibatch Adam on
the pooled rows, so it does not matter how sharply the sites differ, or whether one lacks whole classes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hansa.core import operators
from hansa.core.state import round_number, state, zeros_like
from hansa.core.value import Value
from hansa.local.optimizers import Weights
from hansa.local.training import LocalTraining

VALIDATE_EVERY = 5
BATCH = 1024
BETAS = 0.9, 0.99
_PEAK_RATE = 0.03


def rounds_for(rows: int) -> int:
    """More rows can support a finer fit."""
    return 200 if rows < 2_000 else 400 if rows < 100_000 else 800


def one_gradient(loss: Callable[[Tensor, Tensor], Tensor]) -> LocalTraining:
    return LocalTraining(loss, partial(torch.optim.SGD, lr=1.0), batch_size=BATCH, steps=1)


def annealed_rate(peak: float, width: int, step: int, steps: int) -> float:
    # Every weight moves by about the rate, so a wider input moves a unit further.
    peak *= min(1, (128 / width) ** 0.5)
    # Noisy labels are best fitted early on, so the rise is slow enough for validation to catch that moment.
    return peak * min(4 * step / steps, 1, 2 * (1 - (step - 1) / steps))


@dataclass(frozen=True)
class AnnealedAdam:
    """Adam at a rate that warms up and then falls to zero, with a standard normal prior on each matrix entry.

    `ServerOptimizer` could do this, but `torch.optim` takes longer to load than a small table takes to train.
    """

    rounds: int
    rows: int
    width: int

    def __call__(self, weights: Value, gradient: Value) -> Value:
        moments = state("moments", (zeros_like(weights), zeros_like(weights)))
        arguments = weights, gradient, moments.value, round_number()
        weights, advanced = operators.map(self._step, *arguments, returns=(weights.member, moments.value.member))
        moments.set(advanced)
        return weights

    def _step(
        self, weights: Weights, gradient: Weights, moments: tuple[Weights, Weights], round: Tensor
    ) -> tuple[Weights, tuple[Weights, Weights]]:
        step, (first, second) = int(round) + 1, BETAS
        rate = annealed_rate(_PEAK_RATE, self.width, step, self.rounds) * (1 - second**step) ** 0.5 / (1 - first**step)
        moved, means, squares = {}, {}, {}
        for name, weight in weights.items():
            pull = gradient[name].add(weight, alpha=1 / self.rows) if weight.dim() > 1 else gradient[name]
            means[name] = moments[0][name].lerp(pull, 1 - first)
            squares[name] = moments[1][name].lerp(pull.square(), 1 - second)
            moved[name] = weight.addcdiv(means[name], squares[name].sqrt() + 1e-6, value=-rate)
        return moved, (means, squares)
