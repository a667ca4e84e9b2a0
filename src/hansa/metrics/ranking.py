"""AUC and KS, from histograms of the scores of negative and positive rows.

Rows that share a bin count as tied. So AUC is off by at most half the share of negative-positive pairs that share a
bin, and KS is low by at most the largest share of the positive rows in one bin.
"""

from statistics import fmean

import torch
from torch import Tensor

from hansa.metrics import intervals
from hansa.metrics.batch import Batch, Counts
from hansa.metrics.score import Score
from hansa.metrics.tasks import Task

_BINARY_BINS = 2**14
_MULTI_BINS = 2**12  # for each class
_FEW_ROWS = 10


def count_scores(batch: Batch) -> dict[str, Tensor]:
    """Histograms [curves, 2, bins]: one curve for two classes, else one for each class against the rest."""
    curves = batch.log_odds.shape[1]
    bins = _BINARY_BINS if curves == 1 else _MULTI_BINS
    curve = torch.arange(curves, device=batch.actual.device)
    positive = batch.actual.unsqueeze(1) == (1 if curves == 1 else curve)
    cells = (2 * curve + positive) * bins + _bin(batch.log_odds, bins)
    return {"histograms": batch.histogram(cells, curves * 2 * bins).view(curves, 2, bins)}


def auc(counts: Counts, task: Task) -> Score:
    """The area under the ROC curve; for more than two classes, the mean over each class against the rest."""
    histograms, rows = counts["histograms"].double(), int(counts["scored"])
    fewest, note = _rarest_class(histograms, rows)
    if not fewest:
        return Score(None, None, rows, note)
    areas, bounds = zip(*(_area(*curve) for curve in histograms), strict=True)
    # The curves share rows. Averaging their bounds is safe whatever the correlation.
    lows, highs = zip(*bounds, strict=True)
    return Score(fmean(areas), (fmean(lows), fmean(highs)), rows, note)


def ks(counts: Counts, task: Task) -> Score:
    """The largest true positive rate minus false positive rate, over all thresholds."""
    histograms, rows = counts["histograms"].double(), int(counts["scored"])
    fewest, note = _rarest_class(histograms, rows)
    if not fewest:
        return Score(None, None, rows, note)
    negatives, positives = histograms[0].cumsum(1)
    gap = float((negatives / negatives[-1] - positives / positives[-1]).max())
    return Score(gap, intervals.kolmogorov(gap, float(negatives[-1]), float(positives[-1])), rows, note)


def _bin(log_odds: Tensor, bins: int) -> Tensor:
    """Bins evenly in sqrt|z| / (1 + sqrt|z|), which covers the whole line and favours no one scale.

    Of 16,384 bins, one spans 0.1% of |z| near 1, 0.3% near 0.01 and 100, and 2.5% near 0.0001 and 10,000.
    """
    log_odds = log_odds.nan_to_num()  # rows with NaN have no weight, but need an index
    warped = log_odds.sign() * (1 - 1 / (1 + log_odds.abs().sqrt()))
    return ((warped + 1) * (bins / 2)).long().clamp(max=bins - 1)


def bin_centres(bins: int) -> Tensor:
    """Gives the log-odds in the middle of each bin."""
    warped = (torch.arange(bins, dtype=torch.float64) + 0.5) / (bins / 2) - 1
    return warped.sign() * (1 / (1 - warped.abs()) - 1).square()


def _area(negatives: Tensor, positives: Tensor) -> tuple[float, intervals.Interval]:
    """The Mann-Whitney statistic, with its variance from each row's placement (DeLong et al., 1988)."""
    negative_rows, positive_rows = float(negatives.sum()), float(positives.sum())
    negatives_below = negatives.cumsum(0) - negatives / 2
    positives_above = positive_rows - positives.cumsum(0) + positives / 2
    area = float(positives @ negatives_below) / (negative_rows * positive_rows)
    variance = _variance_of_mean(negatives_below / negative_rows - area, positives)
    variance += _variance_of_mean(positives_above / positive_rows - area, negatives)
    return area, intervals.area_under_curve(area, variance, negative_rows, positive_rows)


def _variance_of_mean(deviations: Tensor, frequencies: Tensor) -> float:
    rows = float(frequencies.sum())
    return float(frequencies @ deviations.square()) / (rows * max(rows - 1, 1))


def _rarest_class(histograms: Tensor, rows: int) -> tuple[int, str | None]:
    """Returns the size of the smallest class, and a note if that is small."""
    binary = len(histograms) == 1
    sizes = histograms[0].sum(1) if binary else histograms[:, 1].sum(1)
    fewest, rarest = int(sizes.min()), int(sizes.argmin())
    noun = "row" if fewest == 1 else "rows"
    which = f"{('negative', 'positive')[rarest]} {noun}" if binary else f"{noun} of class {rarest}"
    amount = f"only {fewest}" if fewest else "no"
    return fewest, f"{amount} {which} among {rows}" if fewest < _FEW_ROWS else None
