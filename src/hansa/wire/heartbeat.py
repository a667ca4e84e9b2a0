"""Keeps a busy site in touch with the hub, so that long work is not taken for death, and can be stopped."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hansa.errors import HansaError
from hansa.wire.link import Link

_BEAT_SECONDS = 0.5


class Interrupted(BaseException):
    """Raised inside the work when the run has stopped. Like KeyboardInterrupt, it passes `except Exception`."""


class Heartbeat:
    """Beats whenever the site is not waiting for news itself. `link` must give up at the first outage."""

    def __init__(self, link: Link) -> None:
        self.stopped: str | None = None
        self._link, self._closed, self._lock = link, threading.Event(), threading.Lock()
        self._is_resting = False
        self._worker: int | None = None
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()

    @contextmanager
    def resting(self) -> Iterator[None]:
        self._is_resting = True
        try:
            yield
        finally:
            self._is_resting = False

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raises `Interrupted` in this thread, between two of Python's instructions, if the run stops."""
        self._worker = threading.get_ident()
        try:
            yield
        finally:
            with self._lock:
                self._worker = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join(_BEAT_SECONDS)

    def _beat(self) -> None:
        while not self._closed.wait(_BEAT_SECONDS):
            if not (self._is_resting or self.stopped):
                with suppress(HansaError):  # the site's own next request meets the same trouble, and deals with it
                    self.stopped = self._link.notice().stopped
            if self.stopped:
                self._interrupt()
        self._link.close()

    def _interrupt(self) -> None:
        with self._lock:
            if self._worker is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._worker), ctypes.py_object(Interrupted))
                self._worker = None
