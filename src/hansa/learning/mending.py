"""Takes a damaged run back to the last round that is whole. What is damaged is set aside, and never deleted."""

import logging
from pathlib import Path

import msgspec

from hansa.files import DamagedError, atomic_write
from hansa.learning.history import Record
from hansa.runs.states import StateManager

_log = logging.getLogger("hansa")


def whole_records(path: Path) -> list[Record]:
    """Reads rounds 1, 2 and so on, up to the first line that is not the next."""
    records, decoder = list[Record](), msgspec.json.Decoder(Record)
    for line in _lines(path):
        try:
            record = decoder.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            break
        if record.round != len(records) + 1:
            break
        records.append(record)
    return records


def mend(checkpoints: StateManager, rounds: Path, *, may_go_back: bool) -> None:
    """Leaves a newest checkpoint that loads, and whose rounds are all recorded. Else it changes nothing, and raises."""
    recorded, faults, saved = len(whole_records(rounds)), dict[int, str](), checkpoints.versions()
    while saved and (fault := _fault(checkpoints, saved[-1], rounds, recorded)):
        faults[saved.pop()] = fault
    if faults:
        fault = next(iter(faults.values()))
        if not may_go_back:
            raise DamagedError(f"{fault}, and the budget cannot pay for rounds twice; restore it. The model is whole")
        if not saved:
            raise DamagedError(f"{fault}; restore it, or remove {checkpoints.folder} to train from the start")
        _log.warning("%s, so the run goes back to round %d", fault, saved[-1])
    for version in faults:
        path = _path(checkpoints, version)
        path.replace(f"{path}.damaged")
    _cut(rounds, recorded)


def _fault(checkpoints: StateManager, version: int, rounds: Path, recorded: int) -> str | None:
    try:
        checkpoints.load(version)
    except DamagedError:
        return f"{_path(checkpoints, version)} is damaged"
    return f"{rounds} is damaged from line {recorded + 1}" if recorded < version else None


def _cut(rounds: Path, recorded: int) -> None:
    """A last line that a kill tore is no damage, unless it is the only one."""
    lines = _lines(rounds)
    if len(lines) > recorded or (not lines and rounds.exists() and rounds.stat().st_size):
        for path, content in ((f"{rounds}.damaged", rounds.read_bytes()), (rounds, b"".join(lines[:recorded]))):
            with atomic_write(path, overwrite=True) as file:
                file.write(content)


def _lines(path: Path) -> list[bytes]:
    return [line + b"\n" for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def _path(checkpoints: StateManager, version: int) -> Path:
    return checkpoints.folder / f"state_{version}.safetensors"
