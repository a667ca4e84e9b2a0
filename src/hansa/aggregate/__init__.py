"""Aggregators: how the clients' values become one at the server. See docs/aggregators.md."""

from hansa.aggregate.basic import ignore_weights, mean, observe, sum
from hansa.aggregate.chains import Chain, chain, stage
from hansa.aggregate.order import Aggregator

__all__ = ["Aggregator", "Chain", "chain", "ignore_weights", "mean", "observe", "stage", "sum"]
