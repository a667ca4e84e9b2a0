"""A character-level transformer in three parts: embedding, backbone and head, with the word table tied to the head.

Each part has an organisation of its own. With --u-shape, the text's owner keeps embedding and head, so the table and
the labels stay at home. The party files are the same for both.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from hansa.vertical import Federation, Party

HERE = Path(__file__).parent
CONTEXT, WIDTH = 32, 64


class Embedding(nn.Module):
    def __init__(self, symbols):
        super().__init__()
        self.words = nn.Parameter(0.1 * torch.randn(symbols, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))

    def forward(self, characters):
        return F.embedding(characters, self.words) + self.positions, self.words


class Backbone(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.05, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(CONTEXT), persistent=False)

    def forward(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden, self.causal, is_causal=True)
        return hidden


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, hidden, word_table, following):
        return F.cross_entropy(F.linear(self.norm(hidden), word_table).flatten(0, 1), following.flatten())


def windows(codes, u_shape):
    rows = codes.unfold(0, CONTEXT + 1, CONTEXT)
    first, last = {"characters": rows[:, :-1]}, {"following": rows[:, 1:]}
    return {"owner": first | last} if u_shape else {"head": last, "embedding": first}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a text, such as Tiny Shakespeare")
    parser.add_argument("--characters", type=int, help="use only the start of the text")
    parser.add_argument("--epochs", type=int, help="by default, as head.yaml says")
    parser.add_argument("--u-shape", action="store_true")
    parser.add_argument("--out", type=Path, help="a folder to store the run in, and to resume from")
    options = parser.parse_args()
    text = options.file.read_text()[: options.characters]
    symbols = {symbol: code for code, symbol in enumerate(sorted(set(text)))}
    training, validation = torch.tensor([symbols[symbol] for symbol in text]).tensor_split([len(text) * 9 // 10])

    torch.manual_seed(0)
    embedding = Party(HERE / "embedding.yaml", Embedding(len(symbols)))
    backbone, head = Party(HERE / "backbone.yaml", Backbone()), Party(HERE / "head.yaml", Head())
    ends = {"owner": [head, embedding]} if options.u_shape else {"head": head, "embedding": embedding}
    run = Federation(ends | {"backbone": backbone}).run(
        windows(training, options.u_shape),
        options.epochs,
        validation=windows(validation, options.u_shape),
        out=options.out,
        on_round=print,
    )
    print(f"{run.history[-1].validation['loss']:.3f} nats a character on the last tenth of the text")
