"""Wide & Deep (Cheng et al., 2016) on Criteo's click log, with its columns split between two organisations.

The publisher has the clicks and 13 counts, and the advertiser has 26 categories. The advertiser's outputs, and their
gradients, travel in 6 bits.
"""

import argparse
import csv
import math
import zlib
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from hansa.vertical import Federation, Party

HERE = Path(__file__).parent
COUNTS, CATEGORIES = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
BUCKETS, WIDTH, CUT = 2**15, 4, 16


def codes(rows, columns, coarsen=str):
    def code(column, cell):
        return zlib.crc32(f"{column}={cell and coarsen(cell)}".encode()) % BUCKETS

    return torch.tensor([[code(column, row[column]) for column in columns] for row in rows])


def doublings(count):
    return str(int(math.log2(1 + max(0, float(count)))))


def split_columns(rows):
    ids, clicked = [row["Id"] for row in rows], torch.tensor([float(row["Label"]) for row in rows])
    return {
        "publisher": {"id": ids, "publisher_codes": codes(rows, COUNTS, doublings), "clicked": clicked},
        "advertiser": {"id": ids, "advertiser_codes": codes(rows, CATEGORIES)},
    }


class Bottom(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.wide, self.deep_table = nn.Embedding(BUCKETS, 1), nn.Embedding(BUCKETS, WIDTH)
        self.deep_layers = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(columns * WIDTH, CUT))
        nn.init.zeros_(self.wide.weight)
        nn.init.normal_(self.deep_table.weight, std=0.01)

    def forward(self, codes):
        looked_up = self.deep_table(codes)
        outputs = self.wide(codes).sum(1), self.deep_layers(looked_up)
        return (*outputs, 0.05 * looked_up.square().sum() / len(codes)) if self.training else outputs


class Top(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(), nn.Linear(2 * CUT, CUT), nn.ReLU(), nn.Linear(CUT, 1))

    def forward(self, own_wide, own_deep, other_wide, other_deep, clicked):
        logits = (own_wide + other_wide + self.layers(torch.cat([own_deep, other_deep], 1)))[:, 0]
        return logits, F.binary_cross_entropy_with_logits(logits, clicked)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a CSV file with the columns Id, Label, I1 to I13 and C1 to C26")
    parser.add_argument("--epochs", type=int, help="by default, as publisher_top.yaml says")
    parser.add_argument("--out", type=Path, help="a folder to store the run in, and to resume from")
    options = parser.parse_args()
    with options.file.open(newline="") as file:
        rows = list(csv.DictReader(file))
    training = [row for position, row in enumerate(rows) if position % 5]

    torch.manual_seed(0)
    publisher = [Party(HERE / "publisher_top.yaml", Top()), Party(HERE / "publisher_bottom.yaml", Bottom(len(COUNTS)))]
    advertiser = Party(HERE / "advertiser_bottom.yaml", Bottom(len(CATEGORIES)))
    run = Federation({"publisher": publisher, "advertiser": advertiser}, id="id").run(
        split_columns(training),
        options.epochs,
        validation=split_columns(rows[::5]),
        metrics=["auc"],
        keep="best",
        out=options.out,
        on_round=print,
    )
    print(f"kept epoch {run.model_round}: validation AUC {run.history[run.model_round - 1].validation['auc']:.3f}")
