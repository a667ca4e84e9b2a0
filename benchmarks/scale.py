"""Measures the simulator at scale: the memory of a million lazy clients, time against the cohort, and Ray's overhead.

`ray` starts a cluster of two nodes on loopback, inside offline.py.
"""

import argparse
import multiprocessing
import statistics
import sys
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np
import offline
import psutil
import torch
import torch.nn.functional as F
import workloads
from torch import nn

import hansa

FEATURES, CLASSES, ROWS = 64, 10, 20


@dataclass(frozen=True)
class Synthetic:
    """Clients that are made on demand. A million of them would take 5 GB."""

    count: int

    def __len__(self):
        return self.count

    def __getitem__(self, client):
        x = np.random.default_rng(client).random((ROWS, FEATURES), np.float32)
        return torch.from_numpy(x), torch.from_numpy(x[:, :CLASSES].argmax(1))


def small_job():
    training = hansa.LocalTraining(F.cross_entropy, partial(torch.optim.SGD, lr=0.1), batch_size=10)
    return hansa.Job(lambda: nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES)), training)


def growth(work):
    """Gives the most that this process grew by during some work, with what its workers held of their own, in MB."""

    def held():
        ours, theirs = psutil.Process().memory_info().rss, 0
        for worker in multiprocessing.active_children():
            try:
                theirs += psutil.Process(worker.pid).memory_full_info().uss
            except (psutil.Error, ValueError):  # it has just ended
                continue
        return ours + theirs

    def watch():
        while not done.wait(0.02):
            seen.append(held())

    seen, done = [held()], threading.Event()
    (watcher := threading.Thread(target=watch)).start()
    work()
    done.set()
    watcher.join()
    return (max(seen) - seen[0]) / 1e6


def memory(options):
    grown = growth(lambda: small_job().run(hansa.Simulator(Synthetic(options.clients), options.cohort), options.rounds))
    print(f"memory  {options.clients:,} clients, {options.cohort:,} a round: grew by {grown:.0f} MB", flush=True)


def cohorts(options):
    job, first = small_job(), None
    for cohort in options.cohorts:
        rounds = max(2, min(20, 40_000 // cohort))
        times, _ = workloads.round_seconds(job, hansa.Simulator(Synthetic(options.clients), cohort), rounds)
        each = statistics.median(times) / cohort
        first = first or each
        print(
            f"cohort {cohort:>9,}  {each * cohort:.3f} s a round  {each * 1e6:.1f} us a client  "
            f"{each / first:.2f} of the first",
            flush=True,
        )


def ray(options):
    if not offline.is_inside():
        if not offline.is_possible():
            sys.exit("Ray is started only in namespaces of its own, and `unshare` is not permitted here")
        settings = ["--workload", options.workload, "--rounds", options.rounds, "--turns", options.turns]
        offline.python(__file__, "ray", *settings, check=True)
        return
    with offline.two_nodes() as cluster:
        cluster.connect()
        compare_workers(options)


def compare_workers(options):
    job = workloads.job(options.workload)
    sites = {
        workers: hansa.Simulator(workloads.clients(), workloads.COHORTS[options.workload], workers=workers)
        for workers in ("ray", 2)
    }
    with sites[2], sites["ray"]:  # so that neither starts its workers again for each turn
        contestants = {
            name: lambda s=s: workloads.round_seconds(job, s, options.rounds)[0] for name, s in sites.items()
        }
        took = workloads.medians(contestants, options.turns)
    print(
        f"{options.workload}  two Ray workers {took['ray']:.4f} s  two local workers {took[2]:.4f} s  "
        f"ray/local {took['ray'] / took[2]:.2f}",
        flush=True,
    )


if __name__ == "__main__":
    parts = {"memory": memory, "cohorts": cohorts, "ray": ray}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of {', '.join(parts)}")
    parser.add_argument("--clients", type=int, default=1_000_000)
    parser.add_argument("--cohort", type=int, default=10_000, help="for `memory`")
    parser.add_argument("--cohorts", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--workload", choices=list(workloads.MODELS), default="cnn", help="for `ray`")
    parser.add_argument("--rounds", type=int, default=5, help="for `memory`, and timed in a turn of `ray`")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)
