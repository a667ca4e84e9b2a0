"""Oracles and small data for the tests of training. Nothing here uses Hansa's own training code."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import hansa

SGD = partial(torch.optim.SGD, lr=0.1)


def clients(sizes=(23, 5, 40, 1, 16, 9, 40), features=12, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    truth = torch.randn(features, classes, generator=generator)
    inputs = [torch.randn(size, features, generator=generator) + 0.1 * index for index, size in enumerate(sizes)]
    return [(x, (x @ truth).argmax(1)) for x in inputs]


def mlp():
    return nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 3))


def initial(make, seed=0):
    torch.manual_seed(seed)
    return make()


def train(model, data, optimizer=SGD, loss=F.cross_entropy, epochs=1, batch_size=8, mu=0.0):
    anchors = [parameter.detach().clone() for parameter in model.parameters()]
    stepper = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    model.train()
    for _ in range(epochs):
        for *inputs, labels in zip(*(part.split(batch_size) for part in data), strict=True):
            stepper.zero_grad()
            value = loss(model(*inputs), labels)
            if mu:
                value = value + mu / 2 * sum(
                    (p - a).square().sum() for p, a in zip(model.parameters(), anchors, strict=True)
                )
            value.backward()
            stepper.step()


def fed_avg(make, data, rounds=3, **settings):
    """FedAvg as the paper states it: the new model is the weighted mean of the clients' models."""
    model, total = initial(make), sum(len(client[-1]) for client in data)
    for _ in range(rounds):
        states = []
        for client in data:
            train(local := copy.deepcopy(model), client, **settings)
            states.append((len(client[-1]) / total, local.state_dict()))
        floats = [name for name, tensor in model.state_dict().items() if tensor.is_floating_point()]
        model.load_state_dict({name: sum(share * state[name] for share, state in states) for name in floats}, False)
    return model


def job(make=mlp, optimizer=SGD, loss=F.cross_entropy, epochs=1, batch_size=8, mu=0.0, shuffle=False, **parts):
    return hansa.Job(make, hansa.LocalTraining(loss, optimizer, epochs, batch_size, shuffle, proximal=mu), **parts)


def assert_same_model(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=tolerance, rtol=tolerance)


def engine_of(run):
    return run.history[-1].notes["engine"].partition(";")[0]


class Scalar(nn.Module):
    """One weight, which is also the prediction for every row."""

    def __init__(self, start=0.0):
        super().__init__()
        self.w = nn.Parameter(torch.tensor([start]))

    def forward(self, x):
        return self.w.expand(len(x))


def half_square(outputs, targets):
    return (outputs - targets).square().mean() / 2


def targets(*values):
    """A client for `Scalar`."""
    return torch.zeros(len(values), 1), torch.tensor(values, dtype=torch.float32)
