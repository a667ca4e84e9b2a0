"""What an earlier Hansa stored still opens. The folders here were written once, and are never written again."""

import shutil
from pathlib import Path

import plain
import pytest
from commands import result_of

import hansa
from hansa import aggregate, algorithms


@pytest.fixture(params=["version_1"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored")


def test_a_table_run_that_was_interrupted_goes_on(stored):
    first_line = (stored / "table/rounds.jsonl").read_text().splitlines()[0]
    resumed, unbroken = (
        result_of("resume", stored / "table"),
        result_of("run", stored / "table/job.yaml", "--out", stored / "new"),
    )
    assert resumed["validation"] == pytest.approx(unbroken["validation"], abs=1e-3)
    assert (stored / "table/rounds.jsonl").read_text().startswith(first_line)


def test_a_python_run_with_state_on_both_sides_goes_on(stored):
    job = algorithms.fed_adam(algorithms.scaffold(plain.job(aggregate=aggregate.robust(), personal="2.bias")))
    sites, seen = hansa.Simulator(plain.clients((9, 12))), []
    resumed = job.run(sites, rounds=4, out=stored / "python", on_round=seen.append)
    assert [record.round for record in seen] == [3, 4]
    plain.assert_same_model(resumed.model_of(1), job.run(sites, rounds=4).model_of(1), 1e-3)
