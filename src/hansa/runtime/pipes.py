"""Carries values between a process and its own worker. These pickles never come from another party."""

import io
import mmap
import pickle
from multiprocessing.connection import Connection
from typing import Any

import torch

_SHARED_BYTES = 64 * 2**20  # only the pages that are written take memory


def shared_memory() -> mmap.mmap:
    return mmap.mmap(-1, _SHARED_BYTES)


class Pipe:
    """The two ends take turns. With memory that both share, a value that fits it does not go through the kernel."""

    def __init__(self, connection: Connection, memory: mmap.mmap | None) -> None:
        self.connection, self.memory = connection, memory

    def send(self, value: Any) -> None:
        _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        data = file.getbuffer()
        if self.memory is not None and len(data) <= len(self.memory):
            self.memory[: len(data)] = data
            data = data[:0]
        self.connection.send_bytes(data)

    def receive(self) -> Any:
        return pickle.loads(self.connection.recv_bytes() or self.memory or b"")


class _Pickler(pickle.Pickler):
    """PyTorch pickles a tensor slowly, and with all of the storage that it views."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided and value.numel():
            flat = value.detach().resolve_conj().contiguous().as_strided([value.numel()], [1])
            return _tensor, (pickle.PickleBuffer(flat.view(torch.uint8).numpy().data), value.dtype, tuple(value.shape))
        return NotImplemented


def _tensor(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    # A copy, as sums depend on alignment in their last bits, and PyTorch aligns only its own memory.
    return torch.frombuffer(data, dtype=dtype).view(shape).clone()
