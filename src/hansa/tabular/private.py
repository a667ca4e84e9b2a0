"""The default training for a table under a privacy budget.

Each round, every site sends a noisy sum of clipped gradients, and the server takes one step. What a round costs is
fixed in advance; only the step's size follows the noisy count of the rows.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hansa import aggregate, tree
from hansa.core import operators
from hansa.core.secrecy import Secure
from hansa.core.state import round_number, state, zeros_like
from hansa.core.value import Value
from hansa.local.optimizers import Weights
from hansa.local.training import LocalTraining
from hansa.prepare import Declared, Preparation
from hansa.prepare.private.agreement import preparation_releases
from hansa.privacy import Gaussian, Privacy
from hansa.tabular.models import loss_for

MODEL = "linear"  # noise grows with the number of weights
_ROUNDS, _SAMPLING, _CLIP = 100, 0.1, 4.0  # the clip is about the length of a row of standardised features
_MOMENTUM, _HIGHEST_RATE = 0.8, 1.5
_WEIGHT_NOISE = 0.15  # the standard deviation that all the noise may add to a weight


def table_budget(privacy: Privacy, declared: Declared | None = None, rounds: int | None = None) -> Privacy:
    """Fills in the defaults for a table, and sets aside what its preparation costs."""
    return replace(
        privacy,
        rounds=rounds or privacy.rounds or _ROUNDS,
        sampling=privacy.sampling or _SAMPLING,
        clip=privacy.clip or _CLIP,
        earlier=preparation_releases(privacy, declared or Declared()),
    )


def private_training(budget: Privacy, preparation: Preparation, *, secure: bool | Secure = False) -> dict[str, Any]:
    """Gives arguments of `Job`. `budget` is from `table_budget`."""
    rounds, sampling, clip = budget.rounds or _ROUNDS, budget.sampling or _SAMPLING, budget.clip or _CLIP
    budget = replace(budget, rounds=rounds, sampling=sampling, clip=clip, clients=preparation.sites)
    multiplier = budget.noise_for(lambda noise: {Gaussian(noise, sampling): rounds})
    batch_size = max(round(sampling * preparation.rows), 1)
    stddev = multiplier * clip * math.sqrt(preparation.sites / (budget.honest if secure else 1))
    # A rate that falls evenly from r to zero adds up noise of r * sqrt(rounds / 3) times that of one step.
    rate = min(_WEIGHT_NOISE / (stddev / batch_size * math.sqrt(rounds / 3)), _HIGHEST_RATE)
    # The server divides. If the sites did, a coordinator could shrink their shares of the noise with a false count.
    train = LocalTraining(loss_for(preparation), partial(torch.optim.SGD, lr=1.0), batch_size=1, steps=1)
    finalize = AnnealedMomentum(rounds, float(f"{rate / batch_size:.3g}"))
    return {"train": train, "aggregate": aggregate.sum(), "finalize": finalize, "privacy": budget, "secure": secure}


@dataclass(frozen=True)
class AnnealedMomentum:
    """Momentum at a rate that falls to zero. Adam would scale noise up to full steps."""

    rounds: int
    rate: float

    def __call__(self, weights: Value, gradient: Value) -> Value:
        velocity = state("velocity", zeros_like(weights))
        ahead = operators.map(_blended, velocity.value, gradient, returns=weights.member)
        velocity.set(ahead)
        return weights - operators.scale(ahead, operators.map(self._rate, round_number()))

    def _rate(self, round: Tensor) -> Tensor:
        return self.rate * (1 - round / self.rounds)


def _blended(velocity: Weights, gradient: Weights) -> Weights:
    return tree.map(lambda old, new: old.lerp(new, 1 - _MOMENTUM), velocity, gradient)
