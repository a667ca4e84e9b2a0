import json
from functools import partial

import pytest
import torch
from federation import make_job, make_model

from hansa import algorithms
from hansa.errors import InputError
from hansa.manifest import Manifest
from hansa.metrics import Task
from hansa.runtime.flows import flows_of
from hansa.wire.gate import Gate, GateError


def test_the_fingerprint_follows_the_job_and_nothing_else():
    jobs = [make_job(), make_job(lr=0.2), make_job(seed=1), make_job(personal="2"), algorithms.scaffold(make_job())]
    assert len({job.manifest().fingerprint for job in jobs}) == len(jobs)
    assert make_job().manifest().fingerprint == jobs[0].manifest().fingerprint


def test_words_and_json_list_each_flow_and_personal_layers_are_in_neither():
    manifest = make_job(personal="2", task=Task("binary", 2)).manifest()
    assert {flow["step"] for flow in json.loads(manifest.to_json())["flows"]} == {
        "every step",
        "training",
        "evaluation",
    }
    assert manifest.fingerprint in str(manifest) and "0.weight=float32[8, 5]" in str(manifest)
    assert not any("2.weight" in flow.content for flow in manifest.flows)


def test_other_frozen_parameters_make_another_job():
    def model(value):
        built = make_model()
        built[0].bias.requires_grad_(False).fill_(value)
        return built

    theirs = json.loads(make_job(model=partial(model, 1)).manifest().to_json())
    make_job(model=partial(model, 1)).manifest().require_same(theirs)
    with pytest.raises(InputError, match=r"model\.frozen"):
        make_job(model=partial(model, 2)).manifest().require_same(theirs)


def test_a_bound_covers_smaller_models_only_and_the_gate_measures_real_values(tmp_path):
    def flows(width, **options):
        return flows_of(make_job(model=partial(make_model, width)).computations, **options)

    gate = Gate(Manifest({}, flows(100, at_most=True)), tmp_path / "sent.jsonl")
    gate.require_listed(flows(8))
    with pytest.raises(GateError, match="not on the manifest"):
        gate.require_listed(flows(200))
    with pytest.raises(GateError, match="allows 64"):
        gate.release(flows(8)[:1], [torch.zeros(100)])
