"""Runs an aggregator on plain lists."""

import torch

import hansa
from hansa.aggregate import stage


def run(aggregator, values, weights=None, *, rounds=None, seed=0):
    """Gives one round's output, or a list of them. A plain list is a client's tensor."""
    values = [value if isinstance(value, dict) else torch.as_tensor(value) for value in values]
    process = aggregator.process(values[0], weighted=weights is not None, seed=seed)
    state, outputs = process.initialize(), []
    for _ in range(rounds or 1):
        outputs.append(process.next(state, values, *([weights] if process.is_weighted else [])))
        state = outputs[-1].state
    return outputs if rounds else outputs[0]


@stage
def spy(inner, update, weight):
    """Measures what each client passes on at its place in a chain."""
    hansa.measure(seen=hansa.gather(update))
    return inner(update, weight)
