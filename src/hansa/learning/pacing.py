"""When a checkpoint is due."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_SECONDS = 5.0
_SHARE = 0.05  # of the time, at most


class Pacing:
    """Asks for one `every` so many rounds or, without that, every few seconds unless saving is slow."""

    def __init__(self, every: int | None) -> None:
        self._every, self._due = every, time.monotonic() + _SECONDS

    def is_due(self, round: int) -> bool:
        return round % self._every == 0 if self._every else time.monotonic() >= self._due

    @contextmanager
    def saving(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._due = time.monotonic() + max(_SECONDS, (time.monotonic() - began) / _SHARE)
