"""Times a round of the simulator beside the pooled pass and a hand-written loop, on the same examples."""

import argparse
import statistics
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import workloads
from workloads import BATCH, CLIENTS, COHORTS, MODELS, RATE

import hansa


def tuned_model(name, device):
    return MODELS[name]().to(device, memory_format=torch.channels_last)


def pooled_pass(model, x, y, batch):
    """The arithmetic that no simulator can skip: one forward and backward pass, with a single model."""
    parameters = list(model.parameters())
    for inputs, labels in zip(x.split(batch), y.split(batch), strict=True):
        torch.autograd.grad(F.cross_entropy(model(inputs), labels), parameters)


def best_pooled_pass(name, device):
    x, y = (torch.cat(parts) for parts in zip(*workloads.clients(device)[: COHORTS[name]], strict=True))
    sizes = [size for size in (125, 250, 500, 1000, 2000, 6000, 60000) if size <= len(y)]
    passes = [partial(pooled_pass, tuned_model(name, device), x, y, size) for size in sizes]
    return min(passes, key=lambda work: statistics.median(workloads.seconds(work, 3, device)))


def hand_loop(name, device):
    """FedAvg as a careful person would write it, with no framework."""
    model, draw = tuned_model(name, device), np.random.default_rng(0)
    parameters = list(model.parameters())
    weights = [parameter.detach().clone() for parameter in parameters]

    def one_round():
        total = [torch.zeros_like(weight) for weight in weights]
        for client in draw.choice(CLIENTS, COHORTS[name], replace=False):
            x, y = workloads.clients(device)[client]
            with torch.no_grad():
                torch._foreach_copy_(parameters, weights)
            for rows in torch.randperm(len(y), device=device).split(BATCH):
                gradients = torch.autograd.grad(F.cross_entropy(model(x[rows]), y[rows]), parameters)
                with torch.no_grad():
                    torch._foreach_add_(parameters, gradients, alpha=-RATE)
            with torch.no_grad():
                torch._foreach_add_(total, parameters, alpha=1 / COHORTS[name])
        weights[:] = total

    return one_round


def compare(name, options):
    job = workloads.job(name)
    sites = hansa.Simulator(
        workloads.clients(options.device), COHORTS[name], device=options.device, engine=options.engine
    )
    runs = []

    def simulator():
        times, run = workloads.round_seconds(job, sites, options.rounds)
        runs.append(run)
        return times

    timed = partial(workloads.seconds, repeats=options.rounds, device=options.device)
    contestants = {
        "hansa": simulator,
        "pooled": partial(timed, best_pooled_pass(name, options.device)),
        "hand": partial(timed, hand_loop(name, options.device), repeats=2),
    }
    took = workloads.medians(contestants, options.turns)
    accuracy = job.evaluate(runs[-1], hansa.Simulator([workloads.images("t10k")]))["accuracy"]
    print(
        f"{name:6}  hansa {took['hansa']:.4f} s  pooled pass {took['pooled']:.4f} s  hand loop {took['hand']:.4f} s  "
        f"hansa/pooled {took['hansa'] / took['pooled']:.2f}  hand/hansa {took['hand'] / took['hansa']:.1f}  "
        f"accuracy {accuracy:.3f}  {runs[-1].history[-1].notes['engine'].partition(';')[0]}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=8, help="timed rounds in a turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--engine", default="auto")
    options = parser.parse_args()
    for name in options.workloads:
        compare(name, options)
