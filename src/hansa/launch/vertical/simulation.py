"""Runs every party of a vertical job in one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from hansa.errors import InputError
from hansa.launch import tables
from hansa.launch.job_file import JobFile, TableFile
from hansa.launch.outcome import Outcome, Reporter
from hansa.launch.store import Store
from hansa.launch.vertical.holding import Holding
from hansa.launch.vertical.joint import scores_of
from hansa.launch.vertical.models import kind_of, manifest_of
from hansa.launch.vertical.prediction import Prediction, Scored
from hansa.launch.vertical.seat import Seat, seats_of
from hansa.launch.vertical.training import Training
from hansa.learning.history import Record
from hansa.metrics.curves import curves_of
from hansa.prepare import Preparation
from hansa.tabular.models import task_of
from hansa.tabular.rows import as_pair
from hansa.wire.memory import in_memory


def simulate(file: JobFile, store: Store, reporter: Reporter, unrecorded: Reporter | None = None) -> Outcome:
    """Starts a run, or goes on with the one in `store`."""
    seats, manifest = seats_of(file), manifest_of(file)
    if not isinstance(file.sites, dict) or file.sites.keys() != {seat.name for seat in seats}:
        raise InputError("`sites` must give each party's file; a run between real sites goes on with `hansa serve`")
    if file.test and len(file.test) != len(seats):
        raise InputError(f"give a test file for each of the {len(seats)} parties, in their order")
    if shortcut := None if file.simulator.protocols else kind_of(seats[0]).without_protocols:
        reporter.notice(shortcut)
    unsited = msgspec.structs.replace(file, sites=None, test=None)
    seats = [seats[0], *(Seat(unsited, seat.name) for seat in seats[1:])]
    holdings = [Holding.to_train(seat, file.sites[seat.name], reporter) for seat in seats]
    parts, beside = {}, tuple(holding.ids for holding in holdings)
    for seat, holding in zip(seats, holdings, strict=True):
        own, told = (store, reporter) if seat.is_lead else (Store(seat.folder_in(store.path)), _NoProgress(reporter))
        own.require_same_inputs({seat.name: (digest := tables.digest(file.sites[seat.name], file.table))})
        parts[seat.name] = Training(holding, digest, own, manifest, told, file.simulator.protocols, beside)
    outcome = in_memory(parts, manifest=None if shortcut else manifest)[seats[0].name]
    if file.test:
        store.keep_outcome(outcome := _tested(outcome, file, store.path, reporter))
    return outcome


def predict(run: Path, entries: Sequence[TableFile], out: Path, overwrite: bool, reporter: Reporter) -> int:
    """Writes a scores file, and returns the number of its rows."""
    parts, scored = _scored(run, entries, reporter)
    parts[0].write(scored, out, overwrite, [part.holding.ids for part in parts])
    return len(scored.matched)


def _scored(run: Path, entries: Sequence[TableFile], reporter: Reporter) -> tuple[list[Prediction], Scored]:
    if not (file := Store(run).job()).vertical:
        raise InputError(f"{run} is not a vertical run; use `hansa predict`")
    seats = seats_of(file)
    if len(entries) != len(seats):
        raise InputError(f"give a file for each party, in this order: {', '.join(file.vertical.parties)}")
    if lacking := [seat.name for seat in seats if not seat.folder_in(run).is_dir()]:
        raise InputError(
            f"{run} does not have {lacking[0]}'s share of the model; use `hansa vertical predict serve` and `join`"
        )
    parts = [
        Prediction.of(seat.folder_in(run), entry, reporter if seat.is_lead else _NoProgress(reporter))
        for seat, entry in zip(seats, entries, strict=True)
    ]
    named = {seat.name: part for seat, part in zip(seats, parts, strict=True)}
    scored = in_memory(named, manifest=manifest_of(file, training=False))[seats[0].name]
    assert scored
    return parts, scored


def _tested(outcome: Outcome, file: JobFile, run: Path, reporter: Reporter) -> Outcome:
    entries = [TableFile(file=entry) if isinstance(entry, str) else entry for entry in file.test or ()]
    (lead, *_), scored = _scored(run, entries, reporter)
    preparation, table = lead.features, lead.holding.table
    assert isinstance(preparation, Preparation)
    counts = scored.matched.numpy() & preparation.has_label(table).to_numpy()
    if not counts.all():
        reporter.notice(f"{table.source}: {counts.sum():,} of {table.height:,} rows are matched and have a known label")
    if not counts.any():
        return outcome
    found = scored.outputs[counts], as_pair(table.take(counts), preparation)[1], task_of(preparation)
    return replace(outcome, test=scores_of(*found, file.metrics), curves=outcome.curves | {"test": curves_of(*found)})


@dataclass(frozen=True)
class _NoProgress:
    """The label holder's bar stands for all."""

    reporter: Reporter

    def notice(self, text: str) -> None:
        self.reporter.notice(text)

    @contextmanager
    def progress(self, title: str, rounds: int) -> Iterator[Callable[[Record], None]]:
        yield lambda record: None

    @contextmanager
    def working(self, title: str) -> Iterator[Callable[[float], None]]:
        yield lambda share: None
