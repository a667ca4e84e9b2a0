"""What a job file's run keeps beside the files of `Job.run`. docs/runs.md describes them."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hansa.errors import InputError
from hansa.files import atomic_write
from hansa.launch.job_file import JobFile, agreed_settings
from hansa.launch.job_yaml import as_yaml, read_job
from hansa.launch.outcome import Outcome, Reporter
from hansa.launch.recording import Recording
from hansa.manifest import Flow, mismatches
from hansa.metrics.curves import Curves
from hansa.prepare import Preparation

VERSION = 1


class _Inputs(msgspec.Struct):
    version: int
    sha256: dict[str, str]


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._recording: Recording | None = None

    @contextmanager
    def recording(self, reporter: Reporter, party: str | None = None) -> Iterator[Reporter]:
        """Once the run has begun here, the folder keeps what the reporter is told, and how the block ends."""
        with ExitStack() as ending:
            self._recording = Recording(self.path, reporter, party, ending)
            yield self._recording

    def require_new(self, but: tuple[str, ...] = ()) -> None:
        if (self.path / "job.yaml").exists():
            raise InputError(f"{self.path} already holds a run; choose another --out, or `hansa resume {self.path}`")
        # A kill can leave a hidden temporary file.
        if self.path.is_file() or any(not entry.name.startswith((".", *but)) for entry in self.path.glob("*")):
            raise InputError(f"{self.path} exists and is not an empty folder; choose another --out")

    def begin(self, file: JobFile) -> None:
        """From here on the run can be resumed."""
        try:
            self._write("job.yaml", as_yaml(file), overwrite=False)
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror or error}; choose another --out") from None
        self._record()

    def holds(self, file: JobFile) -> bool:
        """Between real sites, the command that starts a run also continues it. Any other job is refused."""
        if not (self.path / "job.yaml").exists():
            self.require_new(but=("sent.jsonl", "sites.json", "kept", "ledger.jsonl"))  # written before a run begins
            return False
        for key, stored, given in mismatches(agreed_settings(self.job()), agreed_settings(file)):
            raise InputError(f"{self.path} holds another job: `{key}` was {stored}, not {given}. Choose another --out")
        return True

    def begin_or_go_on(self, file: JobFile) -> None:
        if not self.holds(file):
            self.begin(replace(file, sites=None, test=None))
        self._record()

    def job(self) -> JobFile:
        if (self.path / "job.yaml").exists():
            return read_job(self.path / "job.yaml")
        if (self.path / "run.json").exists():
            raise InputError(f"{self.path} was made by `job.run(out=...)`, so it has no job.yaml; use it from Python")
        raise InputError(f"{self.path} is not a run, as it has no job.yaml; check the path, or start the run again")

    def require_same_inputs(self, digests: dict[str, str]) -> None:
        with suppress(FileNotFoundError):
            stored = self._read("inputs.json", _Inputs).sha256
            if changed := [site for site in stored | digests if stored.get(site) != digests.get(site)]:
                what = "has changed, or `table` has" if stored.keys() == digests.keys() else "is not of this run"
                raise InputError(f"the file of site {changed[-1]} {what}; start a new run in another folder")

    def keep_inputs(self, digests: dict[str, str]) -> None:
        self._write_json("inputs.json", _Inputs(VERSION, digests))

    def keep_preparation(self, preparation: Preparation) -> None:
        self._write("preparation.json", preparation.to_json().encode())

    def preparation(self) -> Preparation | None:
        path = self.path / "preparation.json"
        try:
            return Preparation.from_json(path.read_bytes()) if path.exists() else None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def keep_flows(self, flows: Iterable[Flow], fingerprint: str | None = None) -> None:
        """A simulation has no fingerprint, as no party has approved one."""
        self._write_json("manifest.json", {"version": VERSION, "fingerprint": fingerprint, "flows": list(flows)})

    def keep_curves(self, curves: dict[str, Curves]) -> None:
        if curves:
            self._write("curves.json", msgspec.json.encode({"version": VERSION, "curves": curves}))

    def keep_outcome(self, outcome: Outcome) -> None:
        self.keep_curves(outcome.curves)
        self._write_json("scores.json", {"version": VERSION} | outcome.as_json())

    def outcome(self) -> Outcome | None:
        """It is written last, so a run that has one is complete."""
        return Outcome.from_json(self._read("scores.json", dict)) if (self.path / "scores.json").exists() else None

    def _record(self) -> None:
        if self._recording:
            self._recording.open()

    def _write_json(self, name: str, content: Any) -> None:
        self._write(name, msgspec.json.format(msgspec.json.encode(content)) + b"\n")

    def _write(self, name: str, content: bytes, overwrite: bool = True) -> None:
        with atomic_write(self.path / name, overwrite=overwrite) as file:
            file.write(content)

    def _read(self, name: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode((self.path / name).read_bytes(), type=kind)
        except msgspec.DecodeError as error:
            raise InputError(f"{self.path / name} is damaged: {error}") from None
