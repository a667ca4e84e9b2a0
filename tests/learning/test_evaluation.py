import copy

import plain
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

import hansa


def test_pooled_and_per_site_scores_are_those_of_the_rows():
    data, model = dict(zip("abc", plain.clients((150, 0, 40)), strict=True)), plain.mlp()
    found = plain.job().evaluate(model, hansa.Simulator(data))
    x, y = (torch.cat(parts) for parts in zip(*data.values(), strict=True))
    assert found["loss"] == pytest.approx(F.cross_entropy(model(x), y).item())
    assert found["f1"] == pytest.approx(metrics.f1_score(y, model(x).argmax(1), average="macro"))
    assert found.sites["c"]["accuracy"].value == pytest.approx((model(x[150:]).argmax(1) == y[150:]).double().mean())
    assert found.sites["b"]["accuracy"].value is None
    assert model.training


def test_sites_with_one_class_each_agree_on_the_task():
    x = torch.randn(40, 12, generator=torch.Generator().manual_seed(0)) / 100
    model, y = torch.nn.Linear(12, 1), (torch.arange(40) >= 25).float()[:, None]
    model.bias.data.fill_(0.25)  # every logit could pass for a probability
    job = plain.job(model, loss=F.binary_cross_entropy_with_logits)
    found = job.evaluate(model, hansa.Simulator([(x[:25], y[:25]), (x[25:], y[25:])]))
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(y, model(x).detach()), abs=0.03)
    assert found["accuracy"] == 15 / 40
    assert found.sites["0"]["auc"].value is None and "25" in found.sites["0"]["auc"].note


def test_the_short_last_batch_weighs_less():
    job = plain.job(plain.Scalar, loss=lambda outputs, labels: labels.mean() + 0 * outputs.sum(), batch_size=4)
    run = job.run(hansa.Simulator([plain.targets(*[1] * 8, 6, 6)]), rounds=1)
    assert run.history[0].loss == pytest.approx(2.0)


def test_records_hold_the_metrics_of_the_rounds_that_are_due():
    def confidence(outputs, labels):
        return outputs.softmax(1).amax(1)

    [(x, y)] = held = plain.clients([50], seed=1)
    job = plain.job(metrics=["accuracy", confidence])
    run = job.run(hansa.Simulator(plain.clients()), rounds=5, validate=hansa.Simulator(held), validate_every=2)
    assert [record.round for record in run.history if record.validation] == [2, 4, 5]
    assert [record.round for record in run.history if "accuracy" in record.metrics] == [2, 4, 5]
    assert run.history[-1].validation["confidence"] == pytest.approx(confidence(run.model(x), y).mean().item())
    assert run.summary["validation"]["accuracy"][-1] == [5, (run.model(x).argmax(1) == y).sum().item() / 50]


@pytest.mark.parametrize("by_hand", [False, True])
def test_fine_tuning_scores_each_clients_own_model(by_hand):
    job, model = plain.job(), plain.mlp()
    pairs = list(zip(plain.clients(), plain.clients(seed=1), strict=True))
    found = job.evaluate(model, hansa.Simulator(pairs), fine_tune=plain.train if by_hand else job.train)
    for client, (practice, (x, y)) in enumerate(pairs):
        plain.train(own := copy.deepcopy(model), practice)
        assert found.sites[str(client)]["loss"].value == pytest.approx(F.cross_entropy(own(x), y).item(), rel=1e-5)


def test_a_model_of_another_shape_is_refused():
    with pytest.raises(hansa.InputError, match=r"no `0.weight` of shape \[16, 12\]"):
        plain.job().evaluate(torch.nn.Linear(12, 3), hansa.Simulator(plain.clients()))
