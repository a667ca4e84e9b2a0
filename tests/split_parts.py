"""Party files written briefly, and small networks to go with them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from hansa.vertical import Party

SGD = {"learning_rate": 0.1, "momentum": 0.5}


def named(words):
    return [{"name": word} for word in words.split()]


def party_file(inputs, outputs, grads=None, scalers=None, *, opt="SGD", hyper=SGD, evaluates=None, **more):
    """`grads` maps each output to its sens, and `scalers` each output to its sens and inputs."""

    def term(output, sens, of=inputs):
        return {"inputs": named(of), "output": {"name": output}, "sens": sens}

    eval_inputs, eval_outputs = evaluates or (inputs, outputs)
    terms = [term(output, sens) for output, sens in (grads or {}).items()]
    return {
        "role": "follower",
        "model": {
            "train_net": {"name": "net", "inputs": named(inputs), "outputs": named(outputs)},
            "eval_net": {"inputs": named(eval_inputs), "outputs": named(eval_outputs), "gt": "y"},
        },
        "opts": [{"type": opt, "grads": terms, "hyper_parameters": dict(hyper)}] if terms else [],
        "grad_scalers": [term(output, *rest) for output, rest in (scalers or {}).items()],
    } | more


class Wired(nn.Module):
    """Calls a function with itself and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def block(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.3), nn.Linear(6, outputs))


def headed(layers, loss=F.mse_loss):
    """A top network over several inputs, of which the last is the label."""
    return Wired(lambda n, *inputs: loss(n.layers(torch.cat(inputs[:-1], 1)), inputs[-1]), layers=layers)


def top_file(inputs, **more):
    return party_file(f"{inputs} y", "loss", {"loss": None}, {"loss": (None, inputs)}, **more)


def bank_and_shop(top=None, bottom=None, seed=0):
    """Gives the same two parties in any process. `top` and `bottom` add keys to their files."""
    torch.manual_seed(seed)
    return {
        "bank": Party(top_file("h", **top or {}), headed(block(4, 1))),
        "shop": Party(party_file("x", "h", {"h": "loss"}, opt="Adam", hyper={"lr": 0.01}, **bottom or {}), block(3, 4)),
    }


def bank_and_shop_rows(count=21):
    x = torch.from_numpy(np.random.default_rng(count).standard_normal((count, 3), np.float32))  # alike on any processor
    ids = [f"{row:03}" for row in range(count)]
    return {"bank": {"y": (x.sum(1, keepdim=True) > 0).float(), "id": ids}, "shop": {"x": x, "id": ids}}


def weights(organisations):
    return {name: party.network.state_dict() for name, party in organisations.items()}
