"""What real sites end with: the shared tensors, and a token for each one's own personal ones."""

from typing import Any

from hansa.core.cohort import PerClient, Remote
from hansa.core.plain import to_plain
from hansa.core.types import Type, as_type
from hansa.local.network import Network


def shared_type(network: Network) -> Type:
    return as_type([network.weights, network.buffers])


def deliver(slots: dict[str, Any], network: Network, sites: Remote) -> None:
    personal = slots.get("personal", PerClient())
    tokens = {sites.name(client): kept for client, kept in personal.values.items() if isinstance(kept, str)}
    sites.deliver([to_plain(shared_type(network), [slots["weights"], slots["buffers"]]), tokens])
