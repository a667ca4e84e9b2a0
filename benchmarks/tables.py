"""Times the command line: its help, a small job beside a bare `import torch`, and a table beside ten times its rows."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def measure(*arguments):
    """Runs Python, and gives its seconds and peak megabytes."""
    began = time.perf_counter()
    child = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def train(files, label):
    with tempfile.TemporaryDirectory() as out:
        return measure("-m", "hansa", "train", *files, "--label", label, "--out", out)


def adult_sites(source, folder, copies):
    """Splits the table into four sites by employer. Each copy of a row gets a sampling weight of its own."""
    header, *rows = (line.split(",") for line in source.read_text().splitlines() if line)
    sites, draw = {}, random.Random(0)
    for age, employer, weight, *rest in rows * copies:
        kind = next((kind for kind in ("Private", "gov", "Self") if kind in employer), "other")
        sites.setdefault(kind, [header]).append([age, employer, str(int(weight) + draw.randrange(1000)), *rest])
    for kind, lines in sites.items():
        (folder / f"{kind}.csv").write_text("\n".join(map(",".join, lines)))
    return sorted(folder.iterdir())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with heart/train/*.csv and adult/train.csv")
    data = parser.parse_args().data
    heart = sorted((data / "heart/train").iterdir())
    turns = [
        (measure("-m", "hansa", "--help"), measure("-c", "import torch"), train(heart, "disease")) for _ in range(5)
    ]
    asking, importing, training = (
        statistics.median(seconds for seconds, _ in runs) for runs in zip(*turns, strict=True)
    )
    print(f"hansa --help {asking:.2f} s")
    print(f"heart {training:.2f} s, import torch {importing:.2f} s: {training / importing:.2f} x", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        once, tenfold = (train(adult_sites(data / "adult/train.csv", Path(folder), n), "income") for n in (1, 10))
    print(
        f"adult {once[0]:.1f} s, {once[1]:.0f} MB; ten times the rows {tenfold[0]:.1f} s, {tenfold[1]:.0f} MB: ", end=""
    )
    print(f"{tenfold[0] / once[0]:.1f} x the time, {tenfold[1] / once[1]:.1f} x the memory")
