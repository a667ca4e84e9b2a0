"""A chain of three organisations, and the process of one of them, which dies after some epoch."""

import os

import safetensors.torch
import torch
import torch.nn.functional as F
from split_parts import bank_and_shop_rows, block, party_file, top_file

from hansa.vertical import Federation, Party

DATA, NEW = bank_and_shop_rows(21), bank_and_shop_rows(10)


def chain():
    torch.manual_seed(0)
    return {
        "bank": Party(top_file("m", evaluates=("m", "score")), block(2, 1), F.binary_cross_entropy_with_logits),
        "cloud": Party(party_file("h", "m", {"m": "loss"}, {"m": ("loss", "h")}), block(4, 2)),
        "shop": Party(party_file("x", "h", {"h": "m"}, opt="Adam", hyper={"lr": 0.01}), block(3, 4)),
    }


def federation(parties, at=None):
    own = {name: party if at in (None, name) else party.config for name, party in parties.items()}
    return Federation(own, batch_size=8, id="id")


def take_part(name, folder, port, dies_after):
    together, url = federation(chain(), name), f"https://localhost:{port}"
    place = {"identity": folder / "keys" / name.replace("bank", "hub"), "out": folder / name, "patience": 120}
    hook = {"on_round": lambda record: record.round == dies_after and os._exit(9)}
    if name == "bank":
        place["listen"] = f"127.0.0.1:{port}"
        together.serve(DATA[name], 4, checkpoint_every=2, **place, **hook)
        safetensors.torch.save_file(together.serve_prediction(NEW[name], **place), folder / "scores")
    else:
        together.join(url, DATA.get(name), **place, **hook)
        (together := federation(chain(), name)).load(place["out"])
        together.join_prediction(url, NEW.get(name), approve=together.manifest().fingerprint, **place)
