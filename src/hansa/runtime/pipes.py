"""Carries values between a process and its own worker."""

import mmap
import pickle
from multiprocessing.connection import Connection
from typing import Any

from hansa.runtime.pickling import Pickler

_SHARED_BYTES = 64 * 2**20  # only the pages that are written take memory


def shared_memory() -> mmap.mmap:
    return mmap.mmap(-1, _SHARED_BYTES)


class Pipe:
    """The two ends take turns. With memory that both share, a value that fits it does not go through the kernel."""

    def __init__(self, connection: Connection, memory: mmap.mmap | None) -> None:
        self.connection, self.memory = connection, memory

    def send(self, value: Any) -> None:
        data = Pickler().dumps(value)
        if self.memory is not None and len(data) <= len(self.memory):
            self.memory[: len(data)] = data
            data = b""
        self.connection.send_bytes(data)

    def receive(self) -> Any:
        return pickle.loads(self.connection.recv_bytes() or self.memory or b"")
