"""What a site keeps between exchanges: each outcome under a new version, never in place of an old one.

The coordinator names the version to go on from. So one that it did not count, or lost in a crash, is never used.
"""

import time
from pathlib import Path
from typing import Any

from hansa.errors import InputError
from hansa.files import DamagedError
from hansa.runs.storage import load_tree, save_tree
from hansa.runtime.messages import Needed


class LostStateError(InputError):
    """The run needs a version that this folder lacks, or holds damaged."""


class Keeping:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._versions = {int(path.stem) for path in folder.glob("*.safetensors") if path.stem.isdecimal()}
        for unfinished in folder.glob(".*.tmp"):
            unfinished.unlink()

    def store(self, values: list[Any]) -> int:
        # From the clock, so that a number is not used again even after the folder was emptied.
        version = max(time.time_ns() // 1000, max(self._versions, default=0) + 1)
        save_tree(self._path(version), values)
        self._versions.add(version)
        return version

    def load(self, version: int) -> list[Any]:
        if version not in self._versions:
            raise LostStateError(f"the run needs state that is not in {self._folder}; join with the folder used before")
        try:
            return load_tree(self._path(version))
        except DamagedError as error:
            raise LostStateError(str(error)) from None

    def prune(self, needed: Needed) -> None:
        for version in {version for version in self._versions if version <= needed.newest} - set(needed.versions):
            self._path(version).unlink(missing_ok=True)
            self._versions.remove(version)

    def _path(self, version: int) -> Path:
        return self._folder / f"{version}.safetensors"
