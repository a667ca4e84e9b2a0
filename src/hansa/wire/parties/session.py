"""One attempt at a protocol, as one party's part meets it."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any, TypeVar

import torch

from hansa.crypto.agreement import SEAL_BYTES
from hansa.manifest import Manifest
from hansa.wire.channel import Message, Part, from_plain, nothing_more
from hansa.wire.codec import MessageError, decode
from hansa.wire.gate import Gate
from hansa.wire.parties.monitor import Condition, Monitor
from hansa.wire.parties.pipes import Pipe
from hansa.wire.parties.sealing import Seal

T = TypeVar("T")


class Session:
    """`pipes` are by sender and recipient. A `failure` reaches the part once it has read all that came before."""

    def __init__(self, own: str, manifest: Manifest, monitor: Monitor, seals: Mapping[str, Seal]) -> None:
        self.own, self.monitor, self.seals = own, monitor, seals
        self.peers = [party for party in manifest.parties if party != own]
        self.pipes = {pair: Pipe() for pair in permutations(manifest.parties, 2)}
        for flow in manifest.flows:
            if pipe := flow.recipient == own and self.pipes.get((flow.sender, own)):
                pipe.most_bytes = max(pipe.most_bytes, flow.most_bytes + SEAL_BYTES * (flow.sender in seals))
        self.awaited: list[Pipe] = []
        self.is_over = self.has_returned = False
        self.failure: Exception | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether nothing will happen here until there is news."""
        return self.has_returned or not all(pipe.is_ready for pipe in self.awaited)

    async def play(self, part: Part[T], gate: Gate) -> T:
        """Cancels the part if the session ends first."""
        playing = asyncio.current_task()
        assert playing

        async def cancel_when_over() -> None:
            await self.monitor.until(lambda: self.is_over)
            playing.cancel()

        watching = asyncio.create_task(cancel_when_over())
        try:
            result = await part({peer: _End(self, gate, peer) for peer in self.peers})
        finally:
            watching.cancel()
        with self.monitor.changing():
            self.has_returned = True
            for peer in self.peers:
                self.pipes[self.own, peer].write(0, [])
        return result

    async def until(self, condition: Condition) -> None:
        while True:
            await self.monitor.until(lambda: condition() or self.is_over or self.failure)
            with self.monitor.lock:
                if self.is_over:
                    raise asyncio.CancelledError
                if condition():
                    return
                if self.failure:
                    raise self.failure


@dataclass
class _End:
    session: Session
    gate: Gate
    peer: str
    sent: int = 0

    async def send(self, message: Message) -> None:
        session, pipe = self.session, self.session.pipes[self.session.own, self.peer]
        await session.until(lambda: not pipe.is_full)
        parcel = self.gate.release_message(session.own, self.peer, message)
        seal = session.seals.get(self.peer)
        parts = [seal.close(bytes(parcel))] if seal else list(parcel.pieces(0, parcel.size, parcel.size))
        with session.monitor.changing():
            pipe.write(sum(map(len, parts)), parts)
        self.sent += parcel.size

    async def receive(self, kind: Any) -> Any:
        if not (encoded := await self._take(self.session.pipes[self.peer, self.session.own])):
            raise nothing_more(self.peer)
        if seal := self.session.seals.get(self.peer):
            encoded = seal.open(encoded)
        return from_plain(decode(torch.frombuffer(encoded, dtype=torch.uint8)), kind, self.peer)

    async def _take(self, pipe: Pipe) -> bytearray:
        session = self.session
        with session.monitor.changing():
            session.awaited.append(pipe)
        try:
            await session.until(lambda: pipe.is_ready)
        finally:
            with session.monitor.lock:
                session.awaited.remove(pipe)
        with session.monitor.lock:
            if pipe.next_size > pipe.most_bytes:
                raise MessageError(f"{self.peer} sent a larger message than the manifest allows")
            return pipe.take()
