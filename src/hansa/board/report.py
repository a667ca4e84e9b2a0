"""The report as a file."""

from pathlib import Path

from hansa.board.files import DAMAGE, opened
from hansa.board.pages import page
from hansa.board.run import StoredRun, is_run
from hansa.errors import InputError
from hansa.files import atomic_write

_MARK = b'<meta name="generator" content="Hansa report 1">'


def write_report(folder: Path, out: Path, overwrite: bool = False) -> None:
    """An earlier report at `out` is replaced, as its run can make it again. Any other file needs `overwrite`."""
    if not is_run(folder):
        raise InputError(f"{folder} is not a run, as it has no run.json or job.yaml; name the --out of a run")
    run = StoredRun(folder, folder.resolve().name)
    content = page("report.html", run=run, on_board=False)
    if run.problems:
        raise InputError(f"in {folder}, {run.problems[0]}; restore it, or see what is left with `hansa board`")
    try:
        with atomic_write(out, overwrite=overwrite or _is_report(out)) as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{out} exists and is not a report; choose another --out, or add --overwrite") from None


def _is_report(path: Path) -> bool:
    try:
        with opened(path) as file:
            return _MARK in file.read(1024)
    except DAMAGE:
        return False
