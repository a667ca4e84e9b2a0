"""Times both halves of vertical learning: matching ids (psi.py), and a split network's epoch (split.py)."""

import argparse

import psi
import split

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    psi.add_options(parser)
    options = parser.parse_args()
    psi.report(options.ids, options.peer, options.tenfold)
    split.report(split.Sizes())
