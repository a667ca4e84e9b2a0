import math
import sys

import numpy as np
import pytest
from opacus.accountants import PRVAccountant, RDPAccountant
from scipy import special, stats

from hansa import InputError, Privacy
from hansa.privacy import Gaussian, Lapse, Skellam, accounting, epsilon_of, least_noise


@pytest.mark.parametrize(
    "history", [[(1.1, 0.01, 1000)], [(5.0, 0.1, 100)], [(40.0, 1.0, 50)], [(12.0, 1.0, 2), (6.0, 0.1, 100)]]
)
def test_epsilon_agrees_with_opacus(history):
    oracle = RDPAccountant()
    oracle.history = history
    ours = epsilon_of({Gaussian(noise, sampling): times for noise, sampling, times in history}, 1e-6)
    assert ours == pytest.approx(oracle.get_epsilon(1e-6), rel=0.01)


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_epsilon_is_a_little_above_the_tight_one():
    oracle = PRVAccountant()
    oracle.history = [(5.0, 0.1, 100)]
    assert 1 < epsilon_of({Gaussian(5.0, 0.1): 100}, 1e-6) / oracle.get_epsilon(1e-6) < 1.1


@pytest.mark.parametrize("epsilon", [0.1, 1, 20])
def test_the_noise_is_the_least_that_fits(epsilon):
    noise = least_noise(lambda noise: {Gaussian(noise, 0.05): 200}, epsilon, 1e-6)
    spent = [epsilon_of({Gaussian(noise * factor, 0.05): 200}, 1e-6) for factor in (1, 0.99)]
    assert spent[0] <= epsilon < spent[1]


@pytest.mark.parametrize(("variance", "shift"), [(8.0, 1), (50.0, 3), (400.0, 5)])
def test_the_skellam_bound_is_above_the_exact_divergence(variance, shift):
    counts = np.arange(-150, 151)
    here, there = (stats.skellam.logpmf(counts - by, variance / 2, variance / 2) for by in (0, shift))
    bounds = accounting._skellam_renyi(Skellam(variance, shift, shift))
    for order, bound in zip(accounting.ORDERS[:7], bounds, strict=False):
        exact = special.logsumexp(order * here + (1 - order) * there) / (order - 1)
        assert exact <= bound <= 1.6 * exact


def test_wide_skellam_noise_costs_what_normal_noise_does():
    skellam = epsilon_of({Skellam(variance=(3 * 1000) ** 2, l1=16_000, l2=1000): 10}, 1e-6)
    assert skellam == pytest.approx(epsilon_of({Gaussian(3): 10}, 1e-6), rel=1e-3)


def test_a_lapse_comes_out_of_delta():
    assert epsilon_of({Gaussian(5): 1, Lapse(4e-6): 2}, 1e-5) == pytest.approx(epsilon_of({Gaussian(5): 1}, 2e-6))
    assert epsilon_of({Gaussian(5): 1, Lapse(4e-6): 3}, 1e-5) == math.inf


def test_nothing_costs_nothing_and_no_noise_everything():
    assert epsilon_of({}, 1e-6) == 0
    assert epsilon_of({Gaussian(0): 1}, 1e-6) == epsilon_of({Skellam(0, 1, 1): 1}, 1e-6) == math.inf


@pytest.mark.parametrize("name", ["epsilon", "delta", "clip", "sampling", "rounds", "clients"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 0, -1, "1"])
def test_a_budget_that_means_nothing_is_refused(name, bad):
    with pytest.raises(InputError, match=name):
        Privacy(**{"epsilon": 1, name: bad})


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(InputError, match=r"pip install 'hansa\[privacy\]'"):
        epsilon_of({Gaussian(1): 1}, 1e-6)
