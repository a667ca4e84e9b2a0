import math
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
from aggregate.running import run
from torch.testing import assert_close

from hansa.aggregate import chain, clip, geometric_median, krum, mean, median, sample, trimmed_mean


def test_median_and_trimmed_mean_agree_with_numpy_and_scipy():
    rows = torch.randn(10, 2, 3)
    values = [{"w": row, "b": row[0, 0]} for row in rows]
    for aggregator, expected in [(median(), np.median(rows, 0)), (trimmed_mean(0.2), scipy.stats.trim_mean(rows, 0.2))]:
        assert_close(run(aggregator, values).result, {"w": torch.tensor(expected), "b": torch.tensor(expected[0, 0])})


def test_krum_keeps_the_values_with_the_nearest_neighbours():
    values = [0.0, 1.0, 3.0, 7.0, 100.0]  # their scores are 10, 5, 13, 52 and 18058
    assert (run(krum(1), values).result, run(krum(1, keep=2), values).result) == (1, 0.5)


def test_the_geometric_median_of_a_triangle_is_its_fermat_point_or_its_heavy_corner():
    corners, weights = [[-1.0, 0.0], [1.0, 0.0], [0.0, 5.0]], [1.0, 1.0, 9.0]
    assert_close(run(geometric_median(iterations=60), corners, weights).result, torch.tensor([0, 1 / math.sqrt(3)]))
    assert_close(run(geometric_median(iterations=60, weighted=True), corners, weights).result, torch.tensor([0.0, 5.0]))


@pytest.mark.parametrize("garbage", [1e6, math.nan])
@pytest.mark.parametrize(
    "aggregator", [median(), trimmed_mean(0.2), krum(2), geometric_median(), chain(clip(10.0), median())], ids=repr
)
def test_a_fifth_of_the_clients_cannot_drag_the_result_away(aggregator, garbage):
    values = [*(1 + 0.01 * torch.randn(8, 5)), *torch.full((2, 5), garbage)]
    assert_close(run(aggregator, values).result, torch.ones(5), atol=0.05, rtol=0)
    assert not (run(mean(), values).result < 100).any()


def test_sampling_is_uniform_and_without_replacement():
    draws = [output.result.tolist() for output in run(sample(2), range(5), rounds=150)]
    counts = Counter(frozenset(draw) for draw in draws)
    assert {len(pair) for pair in counts} == {2}
    assert len(counts) == 10
    assert scipy.stats.chisquare(list(counts.values())).pvalue > 0.01


def test_sampling_gives_all_of_a_small_cohort_with_each_value_whole():
    result = run(sample(5), [{"x": torch.tensor(x), "y": torch.tensor([-x])} for x in (1, 2, 3)]).result
    assert sorted(zip(result["x"].tolist(), result["y"].tolist(), strict=True)) == [(1, [-1]), (2, [-2]), (3, [-3])]
