"""The workloads that the benchmarks share: Fashion-MNIST dealt to 1000 clients of 60 images.

The images come from Debian's `dataset-fashion-mnist`, or from the folder that FASHION_MNIST names.
"""

import gzip
import os
import statistics
import time
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import hansa

CLIENTS, BATCH, RATE = 1000, 20, 0.05
COHORTS = {"mlp": 100, "cnn": 100, "linear": 1000}


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )


def cnn():
    features = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


MODELS = {"mlp": mlp, "cnn": cnn, "linear": linear}


@cache
def images(split):
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    pixels, labels = (
        torch.tensor(
            np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())[skip:], np.uint8)
        )
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return pixels.view(-1, 1, 28, 28) / 255, labels.long()


@cache
def clients(device="cpu"):
    return [(x.to(device), y.to(device)) for x, y in hansa.partition.iid(images("train"), CLIENTS)]


def job(name, proximal=0.0, **parts):
    training = hansa.LocalTraining(F.cross_entropy, partial(torch.optim.SGD, lr=RATE), 1, BATCH, proximal=proximal)
    return hansa.Job(MODELS[name], training, **parts)


def seconds(work, repeats, device="cpu"):
    """Times calls of a function, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        work()
        if device != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - began)
    return times[1:]


def round_seconds(job, sites, rounds):
    """Times whole rounds from outside, after one to warm up. Also returns the run."""
    ends = []
    run = job.run(sites, rounds + 1, on_round=lambda record: ends.append(time.perf_counter()))
    return np.diff(ends).tolist(), run


def medians(contestants, turns):
    """Lets the contestants take turns, so that a noisy spell of the machine falls on all of them."""
    times = {name: [] for name in contestants}
    for _ in range(turns):
        for name, contestant in contestants.items():
            times[name] += contestant()
    return {name: statistics.median(found) for name, found in times.items()}
