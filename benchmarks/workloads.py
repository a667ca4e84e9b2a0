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


def mlp(normalise=None, dropout=0.0):
    def hidden(inputs):
        layers = nn.Linear(inputs, 200), normalise and normalise(200), nn.ReLU(), dropout and nn.Dropout(dropout)
        return filter(None, layers)

    return nn.Sequential(nn.Flatten(), *hidden(784), *hidden(200), nn.Linear(200, 10))


def cnn():
    features = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 10))


class BagOfTokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(49 * 256, 32), nn.Linear(32, 10)

    def forward(self, tokens):
        return self.head(self.embedding(tokens).mean(1))


def as_tokens(pixels):
    """One token for each of 49 pixels, which tells its place and its shade."""
    return (pixels[:, 0, 2::4, 2::4].flatten(1) * 255).round().long() + 256 * torch.arange(49)


MODELS = {
    **{"mlp": mlp, "cnn": cnn, "linear": linear, "momentum": mlp, "adam": mlp, "dropout": partial(mlp, dropout=0.2)},
    **{"layernorm": partial(mlp, nn.LayerNorm), "batchnorm": partial(mlp, nn.BatchNorm1d), "embedding": BagOfTokens},
}
COHORTS = dict.fromkeys(MODELS, 100) | {"linear": 1000}
OPTIMIZERS = dict.fromkeys(MODELS, partial(torch.optim.SGD, lr=RATE)) | {
    "momentum": partial(torch.optim.SGD, lr=RATE, momentum=0.9, weight_decay=5e-4),
    "adam": partial(torch.optim.Adam, lr=0.001),
}
INPUTS = {"embedding": as_tokens}  # the others take the images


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


def examples(split, inputs=None):
    x, y = images(split)
    return inputs(x) if inputs else x, y


@cache
def clients(device="cpu", inputs=None):
    return [(x.to(device), y.to(device)) for x, y in hansa.partition.iid(examples("train", inputs), CLIENTS)]


def job(name, proximal=0.0, precision="float32", **parts):
    settings = {"batch_size": BATCH, "proximal": proximal, "precision": precision}
    return hansa.Job(MODELS[name], hansa.LocalTraining(F.cross_entropy, OPTIMIZERS[name], **settings), **parts)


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
