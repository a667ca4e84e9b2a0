"""Checks that all parties hold the same ids in the same order. A plain hash would let one test guesses at leisure."""

import hashlib
from collections.abc import Sequence

import msgspec
import numpy as np

from hansa.crypto.group import Key
from hansa.errors import InputError
from hansa.protocols.psi.messages import Alignment, BlindedDigest
from hansa.protocols.psi.points import POINT, Blinder, Points, packed, unpacked
from hansa.wire.channel import Channel, Peers


async def require_aligned(peers: Peers, lead: str, ids: Sequence[str]) -> None:
    """Raises at every party, or at none. The lead learns whose list is not its own, and nothing of that list."""
    key, blinder = Key(), Blinder()
    own = await blinder.hash(key, [hashlib.sha256(msgspec.json.encode(list(ids))).hexdigest()])
    if lead in peers:
        leads = await blinder.blind(key, await _receive(peers[lead], 1), lead)
        await peers[lead].send(BlindedDigest(packed(np.concatenate([leads, own]))))
        differing = [] if (await peers[lead].receive(Alignment)).is_shared else ["another party"]
    else:
        differing = [name for name, peer in peers.items() if not await _agrees(peer, own, key, blinder)]
        for peer in peers.values():
            await peer.send(Alignment(not differing))
    if differing:
        raise InputError(
            f"the rows here are not those of {' and '.join(differing)}, or not in the same order; "
            "match the ids again, with the files as they are now"
        )


async def _agrees(peer: Channel, own: Points, key: Key, blinder: Blinder) -> bool:
    await peer.send(BlindedDigest(packed(own)))
    reply = await _receive(peer, 2)
    return reply[:1].tobytes() == (await blinder.blind(key, reply[1:], peer.peer)).tobytes()


async def _receive(peer: Channel, count: int) -> Points:
    return unpacked((await peer.receive(BlindedDigest)).points, count, POINT, peer.peer)
