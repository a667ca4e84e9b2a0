"""One party's place in a vertical job."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from hansa.data.tables import Table, column_key
from hansa.launch.job_file import JobFile, TableSection, VerticalSection
from hansa.launch.protection import columns_of
from hansa.prepare import Columns
from hansa.prepare.own import NO_LABEL
from hansa.vertical.folders import party_folder


@dataclass(frozen=True)
class Seat:
    file: JobFile
    name: str

    @property
    def table(self) -> TableSection:
        assert self.file.table
        return self.file.table

    @property
    def vertical(self) -> VerticalSection:
        assert self.file.vertical
        return self.file.vertical

    @property
    def lead(self) -> str:
        """Names the label holder."""
        return self.vertical.parties[0]

    @property
    def partners(self) -> list[str]:
        return self.vertical.parties[1:]

    @property
    def is_lead(self) -> bool:
        return self.name == self.lead

    @property
    def id(self) -> str:
        return self.vertical.ids.get(self.name) or str(self.table.id)

    @property
    def model(self) -> str:
        """Names the kind of model."""
        named = self.file.model or "mlp"
        return str(named.get("name") if isinstance(named, dict) else named).lower()

    @property
    def seed(self) -> int:
        return self.file.seed or 0

    @property
    def named_columns(self) -> list[str]:
        """Those that the job ignores or insists on. Each may be any party's."""
        return [*self.ignored, *self.table.use]

    def columns(self, table: Table) -> Columns:
        ignore, use = (tuple(name for name in names if name in table) for names in (self.ignored, self.table.use))
        if self.is_lead:
            return replace(columns_of(self.file), id=self.id, ignore=ignore, use=use)
        return Columns(NO_LABEL, self.id, ignore + (self.table.label,) * self.may_copy_label(table), use=use)

    def may_copy_label(self, table: Table) -> bool:
        """A partner's column of the label's name is left out, unless the job insists on it."""
        label = self.table.label
        return not self.is_lead and label in table and column_key(label) not in map(column_key, self.table.use)

    def folder_in(self, run: Path) -> Path:
        return party_folder(run, self.name, self.lead)

    @property
    def ignored(self) -> list[str]:
        return [self.table.ignore] if isinstance(self.table.ignore, str) else self.table.ignore


def seats_of(file: JobFile) -> list[Seat]:
    assert file.vertical
    return [Seat(file, name) for name in file.vertical.parties]
