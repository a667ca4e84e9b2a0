import math

import pytest
import torch
from aggregate.running import run
from torch.testing import assert_close

from hansa import tree
from hansa.aggregate import chain, compressed, dft, hadamard, mean, quantise, sum, top_k
from hansa.aggregate.compression import QuantisedSum, SparseSum

MLP = dict(torch.nn.Sequential(*map(torch.nn.Linear, (784, 200, 200), (200, 200, 10))).state_dict())


@pytest.mark.parametrize("bits", [1, 3, 8, 16])
def test_quantised_values_lie_on_a_neighbouring_level(bits):
    value = torch.randn(101)
    result = run(quantise(bits, threshold=0), [value]).result
    exact, level = ((x.double() - value.min()) / (value.max() - value.min()) * (2**bits - 1) for x in (value, result))
    assert_close(level, level.round(), atol=0.02, rtol=0)
    assert (level - exact).abs().max() < 1.02


def test_quantisation_is_unbiased_and_independent_between_clients_and_rounds():
    value, clients = torch.linspace(0, 1, 11), 1000
    first, second = (output.result for output in run(quantise(1, threshold=0), [value] * clients, rounds=2))
    assert_close(first, value, atol=4 * 0.5 / math.sqrt(clients), rtol=0)
    assert not torch.equal(first, second)


def test_only_tensors_longer_than_the_threshold_are_quantised():
    value = {"at": torch.randn(20_000), "over": torch.randn(20_001)}
    aggregator = compressed(zeroing=False, clipping=False)
    result = run(aggregator, [value]).result
    assert torch.equal(result["at"], value["at"])
    assert len(result["over"].unique()) <= 256
    assert aggregator.process(value).bytes_sent == 4 * 20_000 + (20_001 + 8) + 4


@pytest.mark.parametrize(
    ("stage", "reducer", "size"), [(quantise(3, threshold=0), QuantisedSum, 38 + 8), (top_k(0.05), SparseSum, 5 * 8)]
)
def test_the_bytes_reported_are_those_that_cross(monkeypatch, stage, reducer, size):
    crossed = []
    monkeypatch.setattr(reducer, "add", lambda _, total, messages: crossed.extend(tree.flatten(messages)))
    run(chain(sum(), stage), [torch.randn(100)])
    assert math.fsum(tensor.nbytes for tensor in crossed) == size
    assert chain(sum(), stage).process(torch.zeros(100)).bytes_sent == size


@pytest.mark.parametrize("rotate", [hadamard, dft])
def test_rotated_four_bit_updates_cost_under_a_seventh(rotate):
    assert chain(rotate(), quantise(bits=4)).process(MLP).bytes_sent < mean().process(MLP).bytes_sent / 7


@pytest.mark.parametrize("rotate", [hadamard, dft])
def test_a_rotation_lessens_the_error_that_an_outlier_causes(rotate):
    value = torch.randn(4096).index_fill(0, torch.tensor([7]), 200.0)
    plain, rotated = (run(chain(*first, quantise(4, threshold=0)), [value]).result for first in ([], [rotate()]))
    assert (rotated - value).norm() < (plain - value).norm() / 3


def test_top_k_takes_the_largest_magnitudes_across_tensors():
    values = [{"a": torch.tensor(a), "b": torch.tensor(b)} for a, b in [([1.0, -5.0], 3.0), ([4.0, 2.0], 1.0)]]
    output = run(chain(sum(), top_k(2, feedback=False)), values)
    assert (output.result["a"].tolist(), output.result["b"], output.state) == ([4, -3], 3, {})


def test_error_feedback_sends_later_what_was_left_out():
    outputs = run(top_k(1), [[5.0, 2.0, 0.0], [0.0, 0.0, 1.0]], rounds=4)
    assert [(2 * output.result).tolist() for output in outputs] == [[5, 0, 1], [5, 0, 1], [0, 6, 1], [10, 0, 1]]
    assert [kept.tolist() for kept in outputs[-1].state["top_k/remainder"]] == [[0, 2, 0], [0, 0, 0]]


def test_a_remainder_never_keeps_nan():
    [kept] = run(top_k(1), [[math.nan, math.nan, 1.0]]).state["top_k/remainder"]
    assert kept.tolist() == [0, 0, 1]


@pytest.mark.parametrize("k", [1.0, 99])
def test_top_k_of_everything_is_the_mean(k):
    assert run(top_k(k), [[1.0, 2.0], [3.0, 6.0]], [1.0, 3.0]).result.tolist() == [2.5, 5]
