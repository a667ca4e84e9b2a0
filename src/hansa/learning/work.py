"""Client work: what the clients do with the weights that they receive."""

import torch
from torch import Tensor

from hansa.core import operators
from hansa.core.state import state
from hansa.core.types import CLIENTS
from hansa.core.value import Value
from hansa.errors import InputError
from hansa.learning.client import Client, Trained
from hansa.local import optimizers
from hansa.local.optimizers import OptimizerState, Weights


def local_steps(client: Client, weights: Value) -> Trained:
    """FedAvg (McMahan et al., 2017): train, and send the change."""
    return client.train(weights)


def full_gradient(client: Client, weights: Value) -> Trained:
    """FedSGD (McMahan et al., 2017): send the gradient over all rows."""
    return client.gradient(weights)


def frozen_optimizer(client: Client, weights: Value) -> Trained:
    """Mime Lite (Karimireddy et al., 2021): clients step with the server's optimizer state, and never change it.

    Each client also sends its gradient over all rows. Their mean advances the state, and bypasses the aggregator.
    """
    make = client.settings.optimizer

    def advance(moments: OptimizerState, weights: Weights, gradient: Weights) -> OptimizerState:
        return optimizers.step(make, moments, weights, gradient)[1]

    moments = state("optimizer", optimizers.initial_state(make, client.network.weights))
    trained = client.train(weights, optimizer_state=operators.broadcast(moments.value))
    gradient = operators.mean(client.gradient(weights).update, client.weight(trained))
    moments.set(operators.map(advance, moments.value, client.server_weights, gradient, returns=moments.value.member))
    return trained


def control_variates(client: Client, weights: Value) -> Trained:
    """SCAFFOLD (Karimireddy et al., 2020, option II): each gradient gains the server's control less the client's.

    A client's control is its mean gradient when it last took part. The server's is their weighted mean, over the
    clients seen so far; a newcomer is not corrected. Each client also sends its control's change, which bypasses the
    aggregator.
    """
    zeros = {name: torch.zeros_like(weight) for name, weight in client.network.weights.items()}
    own, counted = state("control", zeros, CLIENTS), state("counted", 0.0, CLIENTS)
    total, total_weight = state("total", zeros), state("total_weight", 0.0)
    shared = operators.scale(total.value, operators.map(_inverse, total_weight.value))
    is_known = operators.map(torch.sign, counted.value, batched=True)
    correction = operators.scale(operators.broadcast(shared) - own.value, is_known)
    trained = client.train(weights, correction=correction)

    rate = _sgd_rate(client)
    per_step = operators.map(lambda n, by: _inverse(n * by.float() * rate), trained.steps, client.factor, batched=True)
    control, weight = operators.scale(trained.update, per_step) - correction, client.weight(trained)
    change = operators.scale(control, weight) - operators.scale(own.value, counted.value)
    own.set(control)
    counted.set(weight)
    total.set(total.value + operators.sum(change))
    total_weight.set(total_weight.value + operators.sum(weight - counted.value))
    return trained


def _inverse(number: Tensor) -> Tensor:
    return torch.where(number > 0, 1 / number, 0)


def _sgd_rate(client: Client) -> float:
    if (rate := optimizers.sgd_rate(client.settings.optimizer, client.network.weights, weight_decay=True)) is None:
        raise InputError("SCAFFOLD reads gradients off the update, so clients need SGD with one rate and no momentum")
    return rate
