from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hansa
from hansa.aggregate import chain, clip, mean
from hansa.core import FormError, MapReduceForm


def make_model():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))


def make_clients():
    generator = torch.Generator().manual_seed(0)
    clients = [tuple(torch.randn(rows, width, generator=generator) * 3 for width in (3, 1)) for rows in (5, 9, 4, 12)]
    clients[2][0].fill_(torch.nan)
    return clients


def by_hand(model, data):
    loss = nn.functional.mse_loss(model(data[0]), data[1])
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return {"error": loss.item()}


LOCAL = hansa.LocalTraining(loss=nn.functional.mse_loss, optimizer=partial(torch.optim.SGD, lr=0.05), batch_size=4)


def with_one_worker(form, state, clients):
    context, total = form.prepare(state), form.zero()
    for client, data in enumerate(clients):
        try:
            total = form.accumulate(total, form.work(data, context, client)[0])
        except hansa.core.WithdrawnError:
            assert client == 2
    return form.update(state, (form.report(total), (), (), ()))


@pytest.mark.parametrize("train", [LOCAL, by_hand], ids=["local training", "by hand"])
def test_a_job_with_adaptive_clipping_survives_the_round_trip(train):
    process = hansa.Job(make_model, train, aggregate=chain(clip(), mean())).process
    form = MapReduceForm.from_process(process)
    back = form.to_process()
    assert back.initialize.signature.equivalent(process.initialize.signature)
    assert back.next.signature.equivalent(process.next.signature)
    assert back.bytes_sent == process.bytes_sent

    clients = make_clients()
    sites, state = hansa.Simulator(clients), back.initialize()
    assert_close(state, process.initialize())
    clipped = 0
    for _ in range(3):
        (expected, attendance), (found, found_attendance) = process.next.run(state, sites), back.next.run(state, sites)
        assert found_attendance == attendance  # with its notes, so the same engine ran
        assert list(attendance.absent) == ["2"]
        assert_close(found, expected)
        assert_close(with_one_worker(form, state, clients), expected)
        state, clipped = found.state, clipped + found.measurements["clip/clipped"]
    assert clipped > 0


def test_a_job_with_personal_layers_is_refused():
    with pytest.raises(FormError, match="no state at the clients"):
        MapReduceForm.from_process(hansa.Job(make_model, LOCAL, personal=["2"]).process)
