"""Reproduces McMahan et al. (2017): their 2NN on MNIST, with 100 clients, 10 a round, batch 10 and one epoch.

They report 97% after 87 rounds on IID clients, and after 664 when each client holds two shards of sorted digits.
"""

import argparse
import gzip
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import hansa

TARGET = 0.97


def read_mnist(folder, split):
    def read(name, header):
        content = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return read("images-idx3", 16).view(-1, 784) / 255, read("labels-idx1", 8).long()


def two_nn():
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))


def training(rate):
    return hansa.LocalTraining(F.cross_entropy, partial(torch.optim.SGD, lr=rate), epochs=1, batch_size=10)


def reproduce(name, clients, test, rate, rounds):
    def show(record):
        if record.round % 25 == 0:
            print(f"{name}: {record}", flush=True)

    job = hansa.Job(two_nn, training(rate))
    sites, test_site = hansa.Simulator(clients, cohort=10), hansa.Simulator([test])
    run = job.run(sites, rounds, validate=test_site, on_round=show)
    accuracies = [record.validation["accuracy"] for record in run.history]
    first = next((f"in round {n}" for n, accuracy in enumerate(accuracies, 1) if accuracy >= TARGET), "never")
    print(f"{name}: test accuracy {accuracies[-1]:.2%} after {rounds} rounds; {TARGET:.0%} first reached {first}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four *-ubyte.gz files")
    parser.add_argument("--split", choices=["iid", "shards", "both"], default="both")
    parser.add_argument("--rounds", type=int, help="by default, as many as the paper needed")
    options = parser.parse_args()
    train, test = read_mnist(options.folder, "train"), read_mnist(options.folder, "t10k")
    if options.split != "shards":
        reproduce("IID", hansa.partition.iid(train, 100), test, rate=0.15, rounds=options.rounds or 87)
    if options.split != "iid":
        reproduce("two shards", hansa.partition.shards(train, 100, 2), test, rate=0.1, rounds=options.rounds or 664)
