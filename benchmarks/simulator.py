"""Times a round of the simulator beside the pooled pass, and beside a hand-written loop or its own `loop` engine."""

import argparse
import statistics
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
import workloads
from workloads import BATCH, CLIENTS, COHORTS, INPUTS, MODELS, RATE

import hansa

MAIN = ("mlp", "cnn", "linear")  # the hand loop knows only plain SGD on images


def tuned_model(name, device):
    return MODELS[name]().to(device, memory_format=torch.channels_last)


def pooled_pass(model, x, y, batch):
    """The arithmetic that no simulator can skip: one forward and backward pass, with a single model."""
    parameters = list(model.parameters())
    for inputs, labels in zip(x.split(batch), y.split(batch), strict=True):
        torch.autograd.grad(F.cross_entropy(model(inputs), labels), parameters)


def best_pooled_pass(name, device):
    cohort = workloads.clients(device, INPUTS.get(name))[: COHORTS[name]]
    x, y = (torch.cat(parts) for parts in zip(*cohort, strict=True))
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
    inputs, runs = INPUTS.get(name), {}
    job, clients = workloads.job(name, precision=options.precision), workloads.clients(options.device, inputs)

    def simulator(engine, rounds):
        sites = hansa.Simulator(clients, COHORTS[name], device=options.device, engine=engine)
        times, runs[engine] = workloads.round_seconds(job, sites, rounds)
        return times

    timed = partial(workloads.seconds, repeats=options.rounds, device=options.device)
    contestants = {
        "hansa": partial(simulator, options.engine, options.rounds),
        "pooled": partial(timed, best_pooled_pass(name, options.device)),
    }
    if name in MAIN:
        contestants["hand loop"] = partial(timed, hand_loop(name, options.device), repeats=2)
    elif options.engine != "loop":
        contestants["loop engine"] = partial(simulator, "loop", 2)
    took, run = workloads.medians(contestants, options.turns), runs[options.engine]
    accuracy = job.evaluate(run, hansa.Simulator([workloads.examples("t10k", inputs)]))["accuracy"]
    print(
        f"{name:9}",
        *(f"{who} {seconds:.4f} s" for who, seconds in took.items()),
        f"hansa/pooled {took['hansa'] / took['pooled']:.2f}",
        *(f"{who}/hansa {took[who] / took['hansa']:.1f}" for who in list(took)[2:]),
        f"accuracy {accuracy:.3f}",
        run.history[-1].notes["engine"].partition(";")[0],
        sep="  ",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(MAIN), help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--rounds", type=int, default=8, help="timed rounds in a turn")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--precision", default="float32")
    options = parser.parse_args()
    for name in options.workloads:
        compare(name, options)
