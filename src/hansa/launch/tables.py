"""The tables that a job file names."""

import hashlib
from pathlib import Path
from typing import Any

from hansa.data.tables import Table, read_table
from hansa.launch.job_file import Spelling, TableFile
from hansa.launch.outcome import Reporter
from hansa.prepare import Preparation


def path_of(entry: str | TableFile) -> Path:
    return Path(entry if isinstance(entry, str) else entry.file)


def reading_options(*spellings: Spelling | str) -> dict[str, Any]:
    """Merges how files are to be read. A later word counts."""
    given = ((name, getattr(spelling, name, None)) for spelling in spellings for name in Spelling.__struct_fields__)
    return {name: option for name, option in given if option is not None}


def read(entry: str | TableFile, spelling: Spelling) -> Table:
    return read_table(path_of(entry), **reading_options(spelling, entry))


def labelled(table: Table, preparation: Preparation, reporter: Reporter) -> Table:
    table, notices = preparation.labelled(table)
    for notice in notices:
        reporter.notice(notice)
    return table


def digest(entry: str | TableFile) -> str:
    with path_of(entry).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
