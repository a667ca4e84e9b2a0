"""Runs a job file as one real site."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from hansa.data.clients import count_examples
from hansa.data.tables import Table, column_key, quoted
from hansa.errors import InputError
from hansa.job import Job
from hansa.launch import tables
from hansa.launch.alone import Alone
from hansa.launch.building import python_plan, table_plan
from hansa.launch.job_file import JobFile, TableFile
from hansa.launch.loading import load_own
from hansa.launch.manifests import OUTCOME, PREPARATION, job_without_data, manifest_of, preparing
from hansa.launch.outcome import Outcome, Reporter, SiteOutcome
from hansa.launch.protection import columns_of
from hansa.launch.store import Store
from hansa.launch.table_sites import rows_of
from hansa.learning.folder import RunFolder
from hansa.prepare import Preparation
from hansa.runtime.messages import MANIFEST, TRAIN, VALIDATION
from hansa.runtime.participant import Participant
from hansa.site import Joined, Site

_Ended = tuple[Outcome, Callable[[], SiteOutcome]]  # the site's own part may take long, so it is made after leaving


@dataclass(frozen=True)
class Joining:
    """`data` and `validation` are the site's own files."""

    site: Site
    file: JobFile
    data: TableFile | None
    validation: Path | None
    reporter: Reporter

    def check(self) -> None:
        """Tries the data, the connection, the certificate and the job. Nothing is trained or sent."""
        manifest = manifest_of(self.file, job := job_without_data(self.file))
        self.site.require_room(manifest, job)
        if self.file.table:
            self._table()
            self.site.check(manifest=manifest)
        else:
            data = self._loaded()
            self.site.check(job, data[TRAIN], data.get(VALIDATION), manifest=manifest)

    def join(self) -> Outcome:
        store, manifest = Store(self.site.out), manifest_of(self.file, job := job_without_data(self.file))
        data: Any = self._table() if self.file.table else self._loaded()
        self.site.require_room(manifest, job)
        connection = self.site.connected(manifest, job.privacy)
        if store.holds(self.file) and (outcome := store.outcome()):
            self.reporter.notice(f"{store.path} holds this job's finished run; to run it again, choose another --out")
            return outcome
        self.reporter.notice(f"{self.site.name} joins job {manifest.fingerprint} at {self.site.url}")
        with connection as participant:
            participant.serve({}, {}, MANIFEST)  # returns once the coordinator is found to run the same job
            store.begin_or_go_on(self.file)
            outcome, own = (self._on_table if self.file.table else self._on_own_data)(participant, data, store)
            if job.privacy:  # by the site's own ledger, not the coordinator's word
                outcome = replace(outcome, privacy=self.site.meter(manifest, job.privacy).spent)
            store.keep_outcome(outcome)  # now, as the coordinator may leave once this site has
        store.keep_outcome(outcome := replace(outcome, sites={self.site.name: own()}))
        return outcome

    def _on_table(self, participant: Participant, table: Table, store: Store) -> _Ended:
        assert self.file.table and self.data
        store.require_same_inputs(digests := {self.site.name: tables.digest(self.data, self.file.table)})
        preparation = self._checked(participant.serve(preparing(self.file), {TRAIN: table}, PREPARATION))
        plan = table_plan(self.file, preparation)
        rows = rows_of(table, self.file, preparation, plan, self.reporter)
        store.keep_inputs(digests)
        store.keep_preparation(preparation)
        outcome, joined = self._train(participant, plan.job, {TRAIN: rows.training, VALIDATION: rows.held_out})
        federated = joined.scores[VALIDATION].pooled if VALIDATION in joined.scores else {}
        alone = Alone(self.file, preparation, self.reporter, is_wanted=not self.file.privacy)
        return outcome, partial(alone.beside, federated, self.site.name, rows)

    def _on_own_data(self, participant: Participant, data: dict[str, Any], store: Store) -> _Ended:
        outcome, joined = self._train(participant, python_plan(self.file).job, data)
        scores = joined.scores.get(VALIDATION) or joined.scores.get(TRAIN)
        counts = [count_examples(data.get(name, ())) or 0 for name in (TRAIN, VALIDATION)]
        return outcome, lambda: SiteOutcome(counts[0], counts[1], scores.pooled if scores else {}, {}, {})

    def _train(self, participant: Participant, job: Job, data: dict[str, Any]) -> tuple[Outcome, Joined]:
        announced = participant.serve(job.computations, data, OUTCOME)
        joined = self.site.train(participant, job, data)
        RunFolder(self.site.out).write_model("model.safetensors", joined.model)
        try:
            return Outcome.from_json(announced), joined
        except (TypeError, msgspec.ValidationError):
            raise InputError("the coordinator's summary cannot be read; use the same version of Hansa") from None

    def _table(self) -> Table:
        assert self.file.table
        if not self.data:
            raise InputError("name this site's table with --data")
        table = tables.read(self.data, self.file.table)
        if not table[self.file.table.label].is_filled.any():
            raise InputError(f"{table.source} has no row with a label in {quoted(self.file.table.label)}")
        return table

    def _loaded(self) -> dict[str, Any]:
        path = tables.path_of(self.data) if self.data else None
        data = {TRAIN: load_own(self.file, "sites", path, self.site.name)}
        data |= {VALIDATION: load_own(self.file, "validation", self.validation, self.site.name)}
        if data[TRAIN] is None:
            raise InputError("name this site's data with --data")
        return {name: part for name, part in data.items() if part is not None}

    def _checked(self, announced: Any) -> Preparation:
        """The preparation decides which cells reach the model, so it must keep to the job."""
        assert self.file.table
        preparation, columns = Preparation.from_json(str(announced)), columns_of(self.file)
        label = column_key(columns.label)
        used = {column_key(part.column) for part in preparation.parts}
        if column_key(preparation.label.column) != label or used & {label, *columns.unused_keys}:
            raise InputError("the coordinator asks for a column that the job leaves out; ask who runs it")
        if preparation.width > self.file.table.most_features:
            raise InputError("the coordinator asks for more features than the job allows; ask who runs it")
        if self.file.privacy and self.file.privacy.clients not in (None, preparation.sites):
            raise InputError("the coordinator counts other sites than the job's noise is sized for; ask who runs it")
        return preparation
