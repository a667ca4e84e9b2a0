"""What the hub tells a site that asks for news."""

from typing import Annotated

import msgspec


class Ticket(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Names a parcel at the hub. An id is random and used once, so no message counts for another question or run."""

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    size: Annotated[int, msgspec.Meta(ge=0)]


class Notice(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`question` is the one that this site has yet to answer. `stopped` says why the run will not go on."""

    question: Ticket | None
    announcements: dict[str, Ticket]
    stopped: str | None
