"""Writes scikit-learn's handwritten digits as the files of four sites, each of which has seen few of some digits.

The images are from the UCI data set by Alpaydin and Kaynak (1998).
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import hansa


def write(path, pixels, digits):
    header = ",".join([*(f"pixel_{number}" for number in range(pixels.shape[1])), "digit"])
    np.savetxt(path, np.column_stack([pixels, digits]), "%d", ",", header=header, comments="")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    test, *others = hansa.partition.iid(tuple(map(torch.tensor, load_digits(return_X_y=True))), 5)
    write(folder / "test.csv", *test)
    train = tuple(map(torch.cat, zip(*others, strict=True)))
    for name, rows in zip("abcd", hansa.partition.dirichlet(train, 4, alpha=0.3, minimum=100), strict=True):
        write(folder / f"site-{name}.csv", *rows)
