"""A run's folder. docs/runs.md describes the format."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
from torch import Tensor, nn

from hansa.errors import InputError
from hansa.files import PathLike, atomic_write, exclusive
from hansa.learning import status
from hansa.learning.history import Record
from hansa.learning.run import Progress, Run
from hansa.learning.settings import differences
from hansa.runs.containers import shaped_like
from hansa.runs.rows import read_jsonl, to_jsonl
from hansa.runs.states import StateManager

FORMAT_VERSION = 1
_OURS = ("rounds.jsonl", "checkpoints", "model.safetensors", "best.safetensors", "last.safetensors", "summary.json")


class _Header(msgspec.Struct):
    version: int
    settings: dict[str, Any] = {}


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.checkpoints = StateManager(self.path / "checkpoints", keep_total=2, keep_first=False)
        self._append = to_jsonl(self.path / "rounds.jsonl", "round")

    @contextmanager
    def claimed(self, settings: dict[str, Any], rounds: int | None = None) -> Iterator[None]:
        """Starts a run here or checks that the stored one is of the same job, and keeps other processes out."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file; a run needs a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        with exclusive(self.path / ".lock", f"another process is running in {self.path}; wait for it, or stop it"):
            self._begin(settings)
            with status.running(self.path, planned_rounds=rounds):
                yield

    def _begin(self, settings: dict[str, Any]) -> None:
        if (self.path / "run.json").exists():
            if difference := next(differences(self.settings(), settings), None):
                raise InputError(f"{self.path} holds a run of another job: {difference}. Choose another folder")
        elif taken := [name for name in _OURS if (self.path / name).exists()]:
            raise InputError(f"{self.path} is not a run, but already has {taken[0]}; choose another folder")
        else:
            self.write_json("run.json", _Header(FORMAT_VERSION, settings))

    def settings(self) -> dict[str, Any]:
        path = self.path / "run.json"
        try:
            header = msgspec.json.decode(path.read_bytes(), type=_Header)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.path} is not a run: it has no run.json") from None
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        if header.version > FORMAT_VERSION:
            raise InputError(f"{self.path} is in format {header.version}, from a later Hansa; upgrade to open it")
        return header.settings

    def latest(self, like: dict[str, Any] | None = None) -> Progress | None:
        """Reads the last checkpoint. `like` is a state, whose classes the slots are then given."""
        stored, _ = self.checkpoints.load_latest()
        if stored is None:
            return None
        if like is not None:
            try:
                stored["state"] = shaped_like(stored["state"], like)
                stored["best"] = shaped_like(stored["best"], {name: like[name] for name in stored["best"]})
            except InputError as error:
                raise InputError(f"{self.path} holds a run of another job: {error}. Choose another folder") from None
        return Progress(**stored)

    def kept_slots(self, progress: Progress) -> dict[str, Any]:
        """Gives a checkpoint's slots, with those of the model that the run keeps."""
        return progress.state | (progress.best if self.settings()["scoring"]["keep"] == "best" else {})

    def history(self, rounds: int) -> list[Record]:
        """Reads the records up to a checkpoint. Later ones are dropped when their rounds are run again."""
        rows = read_jsonl(self.path / "rounds.jsonl") if (self.path / "rounds.jsonl").exists() else []
        try:
            return [record for record in msgspec.convert(rows, list[Record]) if record.round <= rounds]
        except msgspec.ValidationError as error:
            raise InputError(f"{self.path / 'rounds.jsonl'} is damaged: {error}") from None

    def add(self, record: Record) -> None:
        self._append(record, record.round)

    def save(self, progress: Progress) -> None:
        if progress.round not in self.checkpoints.versions():
            self.checkpoints.save(progress, progress.round)

    def finish(self, run: Run) -> None:
        self.write_model("model.safetensors", run.model)
        other, model = ("last", run.last_model) if run.keep == "best" else ("best", run.best_model)
        self.write_model(f"{other}.safetensors", model)
        self.write_json("summary.json", {"version": FORMAT_VERSION} | run.summary)

    def write_model(self, name: str, model: nn.Module) -> None:
        # Copies, as safetensors refuses tensors that share memory.
        tensors = {key: t.clone().contiguous() for key, t in model.state_dict().items() if isinstance(t, Tensor)}
        with atomic_write(self.path / name, overwrite=True) as file:
            file.write(safetensors.torch.save(tensors, {"format": "pt"}))

    def write_json(self, name: str, content: Any) -> None:
        with atomic_write(self.path / name, overwrite=True) as file:
            file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
