"""Files that survive a kill, and cells that survive a spreadsheet."""

import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from hansa.errors import InputError

__all__ = ["atomic_write", "spreadsheet_safe"]

PathLike: TypeAlias = str | os.PathLike[str]

_FORMULA_START = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@contextmanager
def atomic_write(path: PathLike, *, overwrite: bool) -> Iterator[BinaryIO]:
    """Yields a binary file that appears at `path` whole, or not at all. Missing folders are made.

    Without `overwrite`, an existing file is a FileExistsError. A kill can leave `.<name>.<random>.tmp` behind.
    """
    path = Path(path)
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(f"{path} already exists")
    path.parent.mkdir(parents=True, exist_ok=True)
    # `tempfile` would make the file private to its owner. The name is cut to stay within the file system's limit.
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if overwrite:
            temporary.replace(path)
        else:
            path.hardlink_to(temporary)  # Unlike a rename, this fails if another writer came first.
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


@contextmanager
def exclusive(path: Path, refusal: str) -> Iterator[None]:
    """Keeps other processes out. The lock ends with this process, and no forked worker inherits it."""
    with path.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            raise InputError(refusal) from None
        yield


def _sync_folder(folder: Path) -> None:
    """Makes a new name durable, so that a power cut cannot keep a later deletion and lose the file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def spreadsheet_safe(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run as a formula.

    >>> [spreadsheet_safe(text) for text in ("=1+1", "-2+3", "-2.5", "north")]
    ["'=1+1", "'-2+3", '-2.5', 'north']
    """
    return f"'{text}" if _FORMULA_START.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text
