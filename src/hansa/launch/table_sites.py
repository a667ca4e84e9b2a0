"""The sites of a table job in simulation: their rows, and what each would have learned alone."""

from pathlib import Path
from typing import Any

import torch
from msgspec.structs import replace

from hansa.data.tables import Table
from hansa.errors import InputError
from hansa.launch import tables
from hansa.launch.building import Plan, columns_of, table_plan
from hansa.launch.job_file import JobFile
from hansa.launch.outcome import Reporter, Scores, SiteOutcome
from hansa.launch.store import Store
from hansa.learning.run import Run
from hansa.prepare import Preparation, agree
from hansa.runtime.simulator import Simulator
from hansa.tabular.rows import Pair, as_pair, split


class TableSites:
    def __init__(self, file: JobFile, store: Store, reporter: Reporter) -> None:
        assert file.table and isinstance(file.sites, dict)
        self.file, self.reporter = file, reporter
        read = {site: tables.read(entry, file.table) for site, entry in file.sites.items()}
        self.digests = {site: tables.digest(entry) for site, entry in file.sites.items()}
        store.require_same_inputs(self.digests)
        columns = columns_of(file.table, file.task)
        self.preparation = store.preparation() or _inherited(file) or agree(read, columns)
        for notice in self.preparation.notices:
            reporter.notice(notice)
        self.plan = table_plan(file, self.preparation)

        share = file.table.held_out if self.plan.validates else 0.0
        if file.table.held_out and not share:
            reporter.notice("there are too few rows to hold any out, so the model is not validated")
        rows = {
            site: split(self._labelled(read.pop(site)), self.preparation, columns, share, self.plan.job.seed)
            for site in file.sites
        }
        self.training = {site: own.training for site, own in rows.items()}
        self.held_out = {site: own.held_out for site, own in rows.items()}
        tests = [self._labelled(tables.read(entry, file.table)) for entry in file.test or ()]
        pairs = [as_pair(table, self.preparation) for table in tests]
        self.test = [tuple(map(torch.cat, zip(*pairs, strict=True)))] if pairs else None

    def _labelled(self, table: Table) -> Table:
        table, notices = self.preparation.labelled(table)
        for notice in notices:
            self.reporter.notice(notice)
        return table

    def compare(self, run: Run) -> dict[str, SiteOutcome]:
        """Trains each site alone, and scores both models on the rows that the site held out."""
        together = self.plan.job.evaluate(run, self._simulator(self.held_out)).sites if self.plan.validates else {}
        outcomes = {}
        for site, (_, labels) in self.training.items():
            held_out = self.held_out[site]
            alone = self._alone(site) if len(self.training) > 1 and len(labels) else None
            scores = [self._scores(alone, data) for data in ([held_out] if len(held_out[1]) else None, self.test)]
            outcomes[site] = SiteOutcome(len(labels), len(held_out[1]), together.get(site, {}), *scores)
        return outcomes

    def _alone(self, site: str) -> tuple[Plan, Run] | None:
        try:
            with self.reporter.progress(f"{site} alone", self.plan.rounds) as advance:
                return train_alone(
                    self.file, self.preparation, self.training[site], self.file.simulator.device, advance
                )
        except InputError as error:  # such as Krum, or patience with no rows to validate on
            self.reporter.notice(f"{site} cannot run this job alone: {error}")
            return None

    def _scores(self, alone: tuple[Plan, Run] | None, data: Any) -> Scores:
        return alone[0].job.evaluate(alone[1], self._simulator(data)).pooled if alone and data else {}

    def _simulator(self, data: Any) -> Simulator:
        return Simulator(data, device=self.file.simulator.device)


def _inherited(file: JobFile) -> Preparation | None:
    """A warm start's weights mean something only on the features that they were trained on."""
    return Store(Path(file.start)).preparation() if file.start else None


def train_alone(file: JobFile, preparation: Preparation, rows: Pair, device: str, on_round: Any) -> tuple[Plan, Run]:
    """Runs the job at one site. It validates on some of its training rows, so the held-out ones stay a fair test."""
    assert file.table
    plan = table_plan(file, replace(preparation, rows=len(rows[1])))
    cut = round(len(rows[1]) * file.table.held_out) if plan.validates else 0  # rows come in the order of their hashes
    validate = Simulator([tuple(part[:cut] for part in rows)], device=device) if cut else None
    sites = Simulator([tuple(part[cut:] for part in rows)], device=device)
    return plan, plan.job.run(sites, plan.rounds, validate=validate, on_round=on_round, **plan.options)
