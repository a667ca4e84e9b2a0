"""A site's ledger: every release that it has made, in a file that only grows. docs/privacy.md gives the format."""

import fcntl
import io
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from hansa.errors import InputError, require_between
from hansa.files import PathLike, atomic_write, writing
from hansa.privacy.accounting import Release, Releases, epsilon_of
from hansa.privacy.budget import Privacy, Spent, Unit


class BudgetError(InputError):
    """A release would pass a job's budget or a ledger's cap, so it was not made."""


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    account: str
    unit: Unit
    releases: list[Release]


class Ledger:
    """Adds up releases across jobs, and refuses any that would take their epsilon at `delta` above `cap`.

    Processes may share the file. With no path, the ledger lasts as long as the object.
    """

    def __init__(self, path: PathLike | None = None, *, cap: float | None = None, delta: float = 1e-5) -> None:
        if cap is not None:
            require_between("cap", cap, 0, ends="()")
        require_between("delta", delta, 0, 1, ends="()")
        self.path, self.cap, self.delta = None if path is None else Path(path), cap, delta
        self._accounts: defaultdict[str, Counter[Release]] = defaultdict(Counter)
        self._unit: Unit | None = None
        self._memory, self._bytes_read = io.BytesIO(), 0

    @property
    def spent(self) -> Spent:
        """What all jobs have spent together."""
        return Spent(epsilon_of(self.releases(), self.delta), self.delta, self._unit or "record")

    def releases(self, account: str | None = None) -> Counter[Release]:
        """Counts the releases of one account, or of all."""
        with self._current():
            return self._total() if account is None else self._accounts[account].copy()

    def require_room(self, releases: Releases, unit: Unit) -> None:
        """Refuses, before it starts, a job that the cap would stop halfway."""
        with self._current():
            self._require_within_cap(releases, unit)

    def charge(self, releases: Sequence[Release], account: str, budget: Privacy) -> None:
        """Returns once the releases are on disk, and only then may they be made. `budget` is the account's own."""
        with self._current() as file:
            self._require_within_cap(Counter(releases), budget.unit)
            if epsilon_of(self._accounts[account] + Counter(releases), budget.delta) > budget.epsilon:
                raise BudgetError(f"the job has spent its privacy budget of epsilon {budget.epsilon:g}")
            file.truncate(self._bytes_read)  # a line that a crash cut short; what it was for never left
            file.seek(self._bytes_read)
            file.write(msgspec.json.encode(_Entry(1, account, budget.unit, list(releases))) + b"\n")
            if self.path:
                file.flush()
                os.fsync(file.fileno())
            self._catch_up(file)

    def _total(self) -> Counter[Release]:
        return sum(self._accounts.values(), Counter())

    def _require_within_cap(self, releases: Releases, unit: Unit) -> None:
        name = self.path or "the ledger"
        if self._unit not in (None, unit):
            raise InputError(f"{name} counts privacy by {self._unit}, which does not add to that by {unit}")
        if self.cap is not None and (total := epsilon_of(self._total() + Counter(releases), self.delta)) > self.cap:
            raise BudgetError(f"this would take {name} to epsilon {total:.3g}, above its cap of {self.cap:g}")

    @contextmanager
    def _current(self) -> Iterator[BinaryIO]:
        """Holds the file against other processes, and reads what has been added to it."""
        if self.path is None:
            self._catch_up(self._memory)
            yield self._memory
            return
        if not self.path.exists():
            _create(self.path)
        with writing(self.path), self.path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            self._catch_up(file)
            yield file

    def _catch_up(self, file: BinaryIO) -> None:
        if file.seek(0, os.SEEK_END) < self._bytes_read:
            raise InputError(f"{self.path} has lost entries while in use; restore it")
        file.seek(self._bytes_read)
        for line in file.read().split(b"\n")[:-1]:
            try:
                entry = msgspec.json.decode(line, type=_Entry)
            except (msgspec.DecodeError, UnicodeError) as error:
                raise InputError(f"{self.path} is damaged, or from a later Hansa ({error}); restore it") from None
            self._accounts[entry.account].update(entry.releases)
            self._unit = entry.unit
            self._bytes_read += len(line) + 1


def _create(path: Path) -> None:
    try:
        with atomic_write(path, overwrite=False):
            pass
    except FileExistsError:
        return  # another process came first
