"""Two uses of aggregators on MNIST: sending a seventh of the bytes, and surviving clients that send garbage."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from mnist import read_mnist, training, two_nn

import hansa
from hansa.aggregate import chain, geometric_median, hadamard, krum, mean, median, quantise, trimmed_mean

CLIENTS = 20
LIARS = CLIENTS // 5


def with_liars(client, weights):
    """Client work in which the first fifth of the clients replace their update with large noise."""

    def garble(update, lies, key):
        noise = partial(torch.randn, generator=torch.Generator().manual_seed(int(key)))
        return {name: 10 * noise(tensor.shape) for name, tensor in update.items()} if lies else update

    trained = client.train(weights)
    lies = hansa.map(lambda number: number < LIARS, hansa.client_number())
    return replace(trained, update=hansa.map(garble, trained.update, lies, hansa.key(hansa.CLIENTS)))


def compress(train, test, rounds):
    sites = hansa.Simulator(hansa.partition.iid(train, 100), cohort=10)
    for name, aggregate in {"plain": mean(), "4 bits, rotated": chain(mean(), hadamard(), quantise(bits=4))}.items():
        job = hansa.Job(two_nn, training(0.15), aggregate=aggregate)
        accuracy = job.evaluate(job.run(sites, rounds), test)["accuracy"]
        print(f"{name:18} accuracy {accuracy:.2%}, {job.process.bytes_sent:,} bytes a client a round", flush=True)


def withstand(train, test, rounds):
    sites = hansa.Simulator(hansa.partition.iid(train, 100)[:CLIENTS])
    for aggregate in (mean(), median(), trimmed_mean(0.2), krum(LIARS), geometric_median()):
        job = hansa.Job(two_nn, training(0.15), aggregate=aggregate, work=with_liars)
        accuracy = job.evaluate(job.run(sites, rounds), test)["accuracy"]
        print(f"{aggregate!s:18} accuracy {accuracy:.2%} with {LIARS} liars among {CLIENTS} clients", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four *-ubyte.gz files")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    train, test = read_mnist(options.folder, "train"), hansa.Simulator([read_mnist(options.folder, "t10k")])
    compress(train, test, options.rounds)
    withstand(train, test, options.rounds)
