"""Party files written briefly, and small networks to go with them."""

from torch import nn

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
