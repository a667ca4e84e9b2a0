"""Times an epoch of a network split between two parties against the same network joined.

The shop has the first half of an MLP, and the bank the second half and the labels. The split epoch is timed in one
process, and between two processes over loopback TLS. Every process has one thread. Figures are medians over the epochs
after the first, and joined epochs are run between the split ones, so that both meet the same load.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from dataclasses import dataclass, fields
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import hansa
from hansa.vertical import Federation, Party

FEATURES, CLASSES, RATE = 128, 10, 1e-3


@dataclass(frozen=True)
class Sizes:
    steps: int = 50
    epochs: int = 7
    batch_size: int = 256
    width: int = 384
    cut: int = 128


def half(inputs, width, outputs):
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def workload(sizes):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(sizes.steps * sizes.batch_size, FEATURES)
    return half(FEATURES, sizes.width, sizes.cut), half(sizes.cut, sizes.width, CLASSES), x, x[:, :CLASSES].argmax(1)


def party_file(inputs, output, sens):
    inputs = [{"name": name} for name in inputs]
    net, terms = {"inputs": inputs, "outputs": [{"name": output}]}, [{"inputs": inputs, "output": {"name": output}}]
    opt = {"type": "Adam", "grads": [terms[0] | {"sens": sens}], "hyper_parameters": {"learning_rate": RATE}}
    file = {"role": "leader", "model": {"train_net": net, "eval_net": net}, "opts": [opt]}
    return file if sens else file | {"grad_scalers": terms}


def federation(sizes):
    bottom, top, x, y = workload(sizes)
    bank = Party(party_file(["h", "y"], "loss", None), top, F.cross_entropy)
    parties = {"bank": bank, "shop": Party(party_file(["x"], "h", "loss"), bottom)}
    return Federation(parties, batch_size=sizes.batch_size), {"bank": {"y": y}, "shop": {"x": x}}


class Stopwatch:
    """Called after each split epoch, it notes that epoch's time, and then times a joined one."""

    def __init__(self, sizes, clock):
        *halves, self.x, self.y = workload(sizes)
        self.network, self.sizes, self.clock = nn.Sequential(*halves), sizes, clock
        self.optimizer = torch.optim.Adam(self.network.parameters(), RATE)
        self.split, self.joined, self.began = [], [], clock()

    def __call__(self, record):
        ended = self.clock()
        self.split.append(ended - self.began)
        for rows in torch.randperm(len(self.x)).split(self.sizes.batch_size):
            self.optimizer.zero_grad()
            F.cross_entropy(self.network(self.x[rows]), self.y[rows]).backward()
            self.optimizer.step()
        self.began = self.clock()
        self.joined.append(self.began - ended)

    def figures(self):
        """Gives the seconds of a split step and of a joined one."""
        return [statistics.median(seconds[1:]) / self.sizes.steps for seconds in (self.split, self.joined)]


def in_one_process(sizes, clock=time.perf_counter):
    (together, data), stopwatch = federation(sizes), Stopwatch(sizes, clock)
    together.run(data, sizes.epochs, on_round=stopwatch)
    return stopwatch.figures()


def shop(sizes, folder, ports):
    together, data = federation(sizes)
    url = f"https://localhost:{ports.get()}"
    together.join(url, data["shop"], identity=folder / "keys/shop", out=folder / "shop", patience=120)


def over_tls(sizes):
    """The shop begins its next epoch while the bank times a joined one, but gets only one forward pass ahead."""
    (together, data), stopwatch = federation(sizes), Stopwatch(sizes, time.perf_counter)
    processes = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as name:
        folder, ports = Path(name), processes.SimpleQueue()
        hansa.provision(folder / "keys", hub="localhost", sites=["shop"])
        other = processes.Process(target=shop, args=(sizes, folder, ports), daemon=True)
        other.start()
        place = {"identity": folder / "keys/hub", "listen": "127.0.0.1:0", "out": folder / "bank"}
        together.serve(data["bank"], sizes.epochs, on_round=stopwatch, on_listen=ports.put, patience=120, **place)
        other.join()
    return stopwatch.figures()


def report(sizes):
    for where, timed in (("in one process", in_one_process), ("over TLS", over_tls)):
        split, joined = timed(sizes)
        print(f"a step {where}: {1000 * split:.1f} ms split, {1000 * joined:.1f} ms joined: {split / joined:.2f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Sizes):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    report(Sizes(**vars(parser.parse_args())))
