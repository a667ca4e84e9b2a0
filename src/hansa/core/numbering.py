"""The names of clients that have none but their numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Numbering(Mapping[str, int]):
    """Maps "0" to 0, "1" to 1 and so on, in no memory."""

    count: int

    def __getitem__(self, name: str) -> int:
        if not (name.isdecimal() and str(int(name)) == name and int(name) < self.count):
            raise KeyError(name)
        return int(name)

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self.count))

    def __len__(self) -> int:
        return self.count
