"""What a site has bound itself to in earlier secure sums. It outlives the site's process, and the coordinator's."""

from pathlib import Path
from typing import Literal

import msgspec

from hansa.errors import InputError
from hansa.files import atomic_write
from hansa.runtime.masked.roll import Precedent


class Promised(msgspec.Struct):
    """The protocol enforces `digests`. The precedent tells a coordinator that has restarted how to keep to them."""

    digests: dict[str, bytes] = {}
    precedent: Precedent | None = None
    version: Literal[1] = 1


class Promises:
    """One small file for each label, which is a hash that the site computed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, label: str) -> Promised:
        try:
            return msgspec.json.decode(self._path(label).read_bytes(), type=Promised)
        except FileNotFoundError:
            return Promised()
        except msgspec.DecodeError:
            raise InputError(f"{self._path(label)} is damaged, so this sum cannot safely be repeated") from None

    def store(self, label: str, promised: Promised) -> None:
        with atomic_write(self._path(label), overwrite=True) as file:
            file.write(msgspec.json.encode(promised))

    def _path(self, label: str) -> Path:
        return self._folder / f"{label}.json"
