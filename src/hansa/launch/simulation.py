"""Runs a job file in the simulator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from hansa.errors import InputError
from hansa.launch.building import Plan, python_plan, trackers_of
from hansa.launch.job_file import JobFile
from hansa.launch.outcome import Outcome, Reporter
from hansa.launch.parts import Parts
from hansa.launch.store import VERSION, Store
from hansa.launch.table_sites import TableSites
from hansa.learning.history import Criterion, Record
from hansa.learning.run import Run
from hansa.runtime.simulator import Simulator


@dataclass(frozen=True)
class _Data:
    sites: Any
    validation: Any
    test: Any


def start(file: JobFile, out: Path, reporter: Reporter) -> Outcome:
    Store(out).require_new()
    return _simulate(file, Store(out), reporter, is_new=True)


def resume(out: Path, reporter: Reporter) -> Outcome:
    return _simulate(Store(out).job(), Store(out), reporter, is_new=False)


def _simulate(file: JobFile, store: Store, reporter: Reporter, *, is_new: bool) -> Outcome:
    """Whatever can be at fault in the input is found before anything is written."""
    if not file.sites:
        raise InputError("the job has no `sites`; to simulate it, name each site's file, or a function that loads them")
    tables = TableSites(file, store, reporter) if file.table else None
    plan = tables.plan if tables else python_plan(file)
    data = _Data(tables.training, tables.held_out, tables.test) if tables else _loaded(file)
    sites = Simulator(data.sites, **msgspec.structs.asdict(file.simulator))
    validate = _scoring(data.validation, sites) if plan.validates else None
    trackers = trackers_of(file, store.path)
    _rehearse(plan, sites, validate)

    if is_new:
        store.begin(file)
    if tables:
        store.keep_inputs(tables.digests, tables.preparation)
    with reporter.progress("training together", plan.rounds) as advance:
        on_round = _telling_absences(advance, reporter)
        run = plan.job.run(
            sites, plan.rounds, out=store.path, validate=validate, on_round=on_round, trackers=trackers, **plan.options
        )
    outcome = _scored(plan, run, validate, _scoring(data.test, sites))
    if tables:
        outcome = replace(outcome, task=tables.preparation.kind, sites=tables.compare(run))
    store.write_json("scores.json", {"version": VERSION} | outcome.as_json())
    return outcome


def _rehearse(plan: Plan, sites: Simulator, validate: Simulator | None) -> None:
    """Tries the options, the metrics and the model's fit to the data, by scoring the model before any round."""
    untrained = plan.job.run(sites, 0, validate=validate, **plan.options)
    if validate:
        scores = plan.job.evaluate(untrained, validate).values
        for watched in (plan.options["best"], getattr(plan.options.get("stop"), "metric", plan.options["best"])):
            Criterion.parse(watched).cost(scores)


def _loaded(file: JobFile) -> _Data:
    def load(key: str) -> Any:
        if not isinstance(reference := getattr(file, key), str | None):
            raise InputError(
                f"without a `table`, `{key}` is module:name, for a function that returns the clients' data"
            )
        found = reference and Parts(file.code).find(key, reference)
        return found() if callable(found) else found

    return _Data(load("sites"), load("validation"), load("test"))


def _scoring(data: Any, sites: Simulator) -> Simulator | None:
    return None if data is None else Simulator(data, device=sites.device, workers=sites.workers)


def _telling_absences(advance: Callable[[Record], None], reporter: Reporter) -> Callable[[Record], None]:
    told: set[tuple[str, str]] = set()

    def on_round(record: Record) -> None:
        for site, reason in sorted(record.absent.items() - told):
            if reason != "dropped out" and len(told) < 20:
                told.add((site, reason))
                reporter.notice(f"round {record.round} goes on without {site}: {reason}")
        advance(record)

    return on_round


def _scored(plan: Plan, run: Run, validate: Simulator | None, test: Simulator | None) -> Outcome:
    if all(record.skipped for record in run.history):
        raise InputError(f"every round was skipped, as {run.history[-1].skipped}")
    found = {name: plan.job.evaluate(run, sites) for name, sites in (("validation", validate), ("test", test)) if sites}
    task = next((evaluation.task.kind for evaluation in found.values() if evaluation.task), None)
    last = run.history[-1]
    model_round = run.best_round if run.keep == "best" else last.round
    scores: dict[str, Any] = {name: evaluation.pooled for name, evaluation in found.items()}
    return Outcome(task, last.round, model_round, run.stopped_early, last.loss, **scores)
