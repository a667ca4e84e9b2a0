"""Jobs under a budget between real sites, each a thread with its own TLS connection."""

from dataclasses import replace

import pytest
from federation import NAMES, Federation, assert_same_model, make_data, make_job

from hansa import InputError, Ledger, Privacy


def private_job(unit="record", secure=False):
    job = make_job(secure=secure)
    return replace(job, train=replace(job.train, steps=1), privacy=Privacy(2, unit=unit, rounds=2, clients=4, clip=1))


@pytest.mark.parametrize(("unit", "secure"), [("record", False), ("record", True), ("client", True)])
def test_each_site_charges_its_own_ledger_and_sends_no_scores(tmp_path, unit, secure):
    federation, job = Federation(tmp_path), private_job(unit, secure)
    joined = federation.join(job, make_data())
    with federation.coordinator() as sites:
        run = job.run(sites, 2)
        with pytest.raises(InputError, match="real sites keep them"):
            job.evaluate(run, sites)
    assert [record.skipped for record in run.history] == [None, None]
    for name in NAMES:
        assert_same_model(joined[name].result(30).model, run.model)
        assert Ledger(tmp_path / name / "ledger.jsonl").releases() == job.releases


def test_a_site_refuses_a_coordinator_that_asks_for_more_than_the_budget(tmp_path):
    federation, job = Federation(tmp_path), private_job()
    federation.join(job, make_data())
    with federation.coordinator() as sites:
        job.run(sites, 2)
        assert "has spent its privacy budget" in job.run(sites, 1).history[0].skipped
    assert [Ledger(tmp_path / name / "ledger.jsonl").releases() for name in NAMES] == [job.releases] * 4
