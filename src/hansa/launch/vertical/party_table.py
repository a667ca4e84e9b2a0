"""A party's table, and its rows that all others have too."""

from dataclasses import dataclass
from typing import Self

from hansa.data.tables import Table, quoted
from hansa.errors import InputError
from hansa.launch import tables
from hansa.launch.ids import Ids, ids_of
from hansa.launch.job_file import TableFile
from hansa.launch.outcome import Reporter
from hansa.launch.vertical.seat import Seat
from hansa.protocols import psi
from hansa.wire.channel import Peers


@dataclass(frozen=True)
class PartyTable:
    seat: Seat
    table: Table
    ids: Ids

    @classmethod
    def to_train(cls, seat: Seat, entry: str | TableFile, reporter: Reporter) -> Self:
        """A row without a label is left out at once, so that no partner hears of it."""
        table = tables.read(entry, seat.table)
        if seat.is_lead:
            table = _labelled(table, seat, reporter)
        elif seat.may_copy_label(table):
            label = seat.table.label
            reporter.notice(
                f"{table.source}: {quoted(label)} is left out, as it may be the label; or say --use {label}"
            )
        return cls.of(seat, table, reporter)

    @classmethod
    def of(cls, seat: Seat, table: Table, reporter: Reporter, *, repeats: bool = False) -> Self:
        if seat.id not in table:
            raise InputError(
                f"{table.source} has no column {quoted(seat.id)}; {table.suggestion(seat.id)} "
                "(if the parties call their ids differently, the job needs an --id for each)"
            )
        ids = ids_of(table, seat.id, repeats=repeats)
        for notice in ids.notices:
            reporter.notice(notice)
        return cls(seat, table, ids)

    async def matched(self, peers: Peers, reporter: Reporter) -> tuple[psi.Overlap, Table]:
        """Gives the common rows, in the order that every party has them in."""
        with reporter.working("matching ids") as advance:
            overlap = await psi.intersect(
                peers, self.seat.lead, self.ids.distinct, progress=lambda done, total: advance(done / total)
            )
        await psi.require_aligned(peers, self.seat.lead, overlap.ids)
        return overlap, self.table.take(self.ids.positions(overlap.ids))


def _labelled(table: Table, seat: Seat, reporter: Reporter) -> Table:
    label = seat.table.label
    if label not in table:
        raise InputError(
            f"{table.source} has no column {quoted(label)}; {table.suggestion(label)} "
            "(the party with the label must be named first)"
        )
    if not (is_filled := table[label].is_filled).any():
        raise InputError(f"{table.source} has no row with a label in {quoted(label)}")
    if is_filled.all():
        return table
    blank = table.height - int(is_filled.sum())
    reporter.notice(
        f"{table.source}: {blank:,} of {table.height:,} rows are left out, as {quoted(label)} is blank or NA"
    )
    return table.take(is_filled)
