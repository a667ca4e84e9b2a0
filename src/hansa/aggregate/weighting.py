"""The arithmetic in which every chain ends by default: a sum, and a division by the total weight."""

from typing import Any

import torch
from torch import Tensor

from hansa import tree
from hansa.aggregate.order import Aggregator
from hansa.core import operators
from hansa.core.blocks import wide
from hansa.core.types import CLIENTS
from hansa.core.value import Value, value


def equal_weight() -> Value:
    return value(torch.ones(()), CLIENTS)


def plain_sum(update: Value, weight: Value) -> Value:
    return operators.sum(update)


def average(
    value_sum: Aggregator,
    update: Value,
    weight: Value,
    weight_sum: Aggregator = plain_sum,
    no_nan_division: bool = False,
) -> Value:
    operators.float_leaves(update, "mean")
    total = value_sum(operators.scale(operators.cast(update, wide), weight), equal_weight())
    divisor = weight_sum(operators.cast(weight, wide), equal_weight())
    if no_nan_division:
        return operators.convert(operators.map(_divide_or_zero, total, divisor, returns=total.member), update.member)
    return operators.convert(operators.divide(total, divisor), update.member)


def _divide_or_zero(total: Any, divisor: Tensor) -> Any:
    return tree.map(lambda leaf: leaf / divisor if divisor else torch.zeros_like(leaf), total)
