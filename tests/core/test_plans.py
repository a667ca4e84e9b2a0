import numpy as np
import torch
from torch.testing import assert_close

import hansa
from hansa import AtClients, AtServer, Rows

F = torch.float32


def test_a_variance_takes_two_exchanges_and_agrees_with_the_pooled_rows():
    @hansa.computation(rows=Rows(torch.float64, 2))
    def variance(rows):
        count = hansa.map(len, rows)
        mean = hansa.mean(hansa.map(lambda x: x.mean(0), rows), count)
        return hansa.mean(hansa.map(lambda x, m: (x - m).square().mean(0), rows, hansa.broadcast(mean)), count)

    pooled = np.random.default_rng(0).normal(3, 2, size=(20, 2))
    assert_close(variance(np.split(pooled, [1, 8])), torch.tensor(pooled.var(0)))
    assert len(variance.plan.exchanges) == 2
    assert variance.plan.bytes_sent == 2 * (2 * 8 + 8)


def test_independent_aggregations_share_an_exchange_wherever_they_are_written():
    @hansa.computation(x=AtClients(F))
    def spread(x):
        above_least = hansa.sum(x - hansa.broadcast(hansa.min(x)))
        return above_least, hansa.max(x)

    assert [len(exchange.reductions) for exchange in spread.plan.exchanges] == [2, 1]
    assert spread([1.0, 2.0, 6.0]) == (6, 6)


def test_clients_compute_nothing_twice_and_nothing_that_is_unused():
    calls = []

    def logged(name):
        return lambda x: calls.append(name) or x * 2

    @hansa.computation(x=AtClients(F))
    def shares(x):
        hansa.sum(hansa.map(logged("unused"), x, returns=F))
        doubled = hansa.map(logged("doubled"), x, returns=F)
        return doubled / hansa.broadcast(hansa.sum(doubled))

    assert list(shares([1.0, 3.0])) == [0.25, 0.75]
    assert calls == ["doubled"] * 2
    assert shares.plan.bytes_sent == 4


def test_a_value_made_in_the_first_exchange_reaches_the_third():
    @hansa.computation(x=AtClients(F))
    def thrice(x):
        own = x + 1
        first = hansa.sum(own)
        second = hansa.sum(x * hansa.broadcast(first))
        return hansa.sum(own * hansa.broadcast(second))

    assert len(thrice.plan.exchanges) == 3
    assert thrice([1.0, 2.0]) == 5 * (3 * 5)


def test_a_computation_at_the_server_needs_no_clients():
    doubled = hansa.computation(x=AtServer(F))(lambda x: x * 2)
    assert (doubled.plan.exchanges, doubled(2.0)) == ((), 4)


def test_only_what_is_broadcast_is_in_the_message():
    @hansa.computation(state=AtServer({"public": F, "private": torch.zeros(9)}), x=AtClients(F))
    def total(state, x):
        return hansa.sum(x * hansa.broadcast(state["public"])), state["private"]

    [exchange] = total.plan.exchanges
    assert [str(node.type) for node in exchange.message] == ["float32@CLIENTS"]
