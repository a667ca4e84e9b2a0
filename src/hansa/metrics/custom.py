"""A user's own metrics."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hansa.errors import InputError
from hansa.metrics.score import Score

SEPARATOR = ":"  # between a metric's name and the name of one of its counts


@dataclass(frozen=True)
class Metric:
    """A metric in two steps, so that it pools across sites.

    `count(outputs, labels)` returns a tensor, or a dict of tensors, of the same shape for every batch. These leave the
    site and are added up. `finish` gets the totals in the same form and returns a number, or None if undefined.

    >>> bias = Metric(
    ...     count=lambda outputs, labels: {"predicted": outputs.sum(), "actual": labels.sum()},
    ...     finish=lambda totals: totals["predicted"] / totals["actual"],
    ... )
    """

    count: Callable[[Any, Any], Mapping[str, Tensor] | Tensor]
    finish: Callable[[Any], float | Tensor | None]

    def __post_init__(self) -> None:
        if not (callable(self.count) and callable(self.finish)):
            raise InputError("a Metric takes two functions: `count(outputs, labels)` and `finish(totals)`")


Custom = Metric | Callable[[Any, Any], Any]


def count(name: str, metric: Custom, outputs: Any, labels: Any, rows: Tensor) -> dict[str, Tensor]:
    if not isinstance(metric, Metric):
        return {name + SEPARATOR: _total(name, metric(outputs, labels), rows)}
    counts = metric.count(outputs, labels)
    parts = counts if isinstance(counts, Mapping) else {"": counts}
    return {f"{name}{SEPARATOR}{part}": _summable(name, value, rows.device) for part, value in parts.items()}


def finish(name: str, metric: Custom, counts: Mapping[str, Tensor]) -> Score:
    rows, prefix = int(counts["rows"]), name + SEPARATOR
    if not rows:
        return Score(None, None, 0, "no rows")
    parts = {key.removeprefix(prefix): total for key, total in counts.items() if key.startswith(prefix)}
    totals = parts[""] if list(parts) == [""] else parts
    value = metric.finish(totals) if isinstance(metric, Metric) else parts[""] / rows
    if value is None or not math.isfinite(value):
        return Score(None, None, rows, f"{name} gave {value} for {rows} rows")
    return Score(float(value), None, rows)


def _total(name: str, result: Any, rows: Tensor) -> Tensor:
    """Turns a batch's mean, or its values by row, into a sum, so that a short batch weighs less."""
    values = _summable(name, result, rows.device).double()
    if values.numel() != 1 and len(values) != rows:
        raise InputError(
            f"the metric {name!r} returned shape {list(values.shape)} for {int(rows)} rows; "
            "return the batch's mean or one value a row"
        )
    return torch.where(rows > 0, values.mean() * rows, 0)


def _summable(name: str, value: Any, device: torch.device) -> Tensor:
    """Widens a count, as sums of bools or of half-precision numbers soon stop growing."""
    try:
        tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None).detach()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"the metric {name!r} returned {type(value).__name__}, not a number or a tensor") from None
    return tensor.to(device, torch.float64 if tensor.is_floating_point() else torch.int64)
