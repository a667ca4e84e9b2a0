"""State that threads and event loops share, and wait on."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import TypeAlias

Condition: TypeAlias = Callable[[], object]


class Monitor:
    """Conditions are tested by whoever makes a change, so that nobody is woken for nothing.

    `lock` alone will do for reading, and for a change that nobody waits for.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._waiting: dict[Future[None], Condition] = {}

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self.lock:
            yield
            for future in [future for future, holds in self._waiting.items() if future.cancelled() or holds()]:
                del self._waiting[future]
                if future.set_running_or_notify_cancel():
                    future.set_result(None)

    def wait(self, condition: Condition, seconds: float | None = None) -> None:
        if future := self._when(condition):
            with suppress(TimeoutError):
                future.result(seconds)
            future.cancel()

    async def until(self, condition: Condition, seconds: float | None = None) -> None:
        if future := self._when(condition):
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await asyncio.wrap_future(future)

    def _when(self, condition: Condition) -> Future[None] | None:
        with self.lock:
            if condition():
                return None
            future: Future[None] = Future()
            self._waiting[future] = condition
            return future
