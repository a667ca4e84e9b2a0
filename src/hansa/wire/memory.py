"""Runs every party of a protocol in one process."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations
from typing import Any, TypeAlias, TypeVar

import torch

from hansa.wire.channel import Message, Part, from_plain, to_plain
from hansa.wire.codec import Parcel, decode

T = TypeVar("T")
Tap: TypeAlias = Callable[[str, str, bytes], object]  # sender, recipient, and the message as it would travel


class _End:
    def __init__(self, own: str, peer: str, queues: Mapping[tuple[str, str], asyncio.Queue[Any]], tap: Tap | None):
        self.peer, self.sent = peer, 0
        self._own, self._out, self._in, self._tap = own, queues[own, peer], queues[peer, own], tap

    async def send(self, message: Message) -> None:
        encoded = bytearray(bytes(Parcel(to_plain(message))))  # a copy, so that parties share no memory or graph
        self.sent += len(encoded)
        if self._tap:
            self._tap(self._own, self.peer, bytes(encoded))
        self._out.put_nowait(torch.frombuffer(encoded, dtype=torch.uint8))

    async def receive(self, kind: Any) -> Any:
        return from_plain(decode(await self._in.get()), kind, self.peer)


def in_memory(parts: Mapping[str, Part[T]], *, tap: Tap | None = None) -> dict[str, T]:
    """Gives each party's result. The first error ends them all."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run(_together(parts, tap))
    with ThreadPoolExecutor(1) as thread:  # a notebook has a loop of its own
        return thread.submit(asyncio.run, _together(parts, tap)).result()


async def _together(parts: Mapping[str, Part[T]], tap: Tap | None) -> dict[str, T]:
    queues: dict[tuple[str, str], asyncio.Queue[Any]] = {pair: asyncio.Queue() for pair in permutations(parts, 2)}
    running = [
        part({peer: _End(own, peer, queues, tap) for peer in parts if peer != own}) for own, part in parts.items()
    ]
    return dict(zip(parts, await asyncio.gather(*running), strict=True))
