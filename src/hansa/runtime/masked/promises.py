"""What a site has bound itself to in earlier secure sums. It outlives the site's process, and the coordinator's."""

from pathlib import Path

import msgspec

from hansa.errors import InputError
from hansa.files import DamagedError, read_json, write_json
from hansa.runtime.masked.roll import Precedent


class Promised(msgspec.Struct):
    """The protocol enforces `digests`. The precedent tells a coordinator that has restarted how to keep to them."""

    digests: dict[str, bytes] = {}
    precedent: Precedent | None = None
    version: int = 1


class Promises:
    """One small file for each label, which is a hash that the site computed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, label: str) -> Promised:
        try:
            return read_json(self._path(label), Promised)
        except FileNotFoundError:
            return Promised()
        except DamagedError:
            raise InputError(f"{self._path(label)} is damaged, so this sum cannot safely be repeated") from None

    def store(self, label: str, promised: Promised) -> None:
        write_json(self._path(label), promised)

    def _path(self, label: str) -> Path:
        return self._folder / f"{label}.json"
