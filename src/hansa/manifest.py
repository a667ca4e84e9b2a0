"""The manifest: everything that can leave a site, derived from a job without any data."""

from __future__ import annotations

import hashlib
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from hansa.errors import InputError

__all__ = ["Flow", "Manifest", "hash_sources"]

PROTOCOL = 1
IN_TRANSIT = "encrypted in transit, and read in the clear there"
_ANY_SITE = "a site"
_SEALED = "sealed from end to end; {} passes it on, and sees only its size"

_CAVEAT = (
    "This bounds the shape, size and protection of what leaves, not its content. Updates, counts and names are "
    "computed from a site's rows and can reveal them, and the coordinator may ask for each step any number of times."
)
_CAVEAT_BETWEEN = (
    "This bounds the size and protection of each message, not its content or how many are sent. What a party computes "
    "from its rows can reveal them, and a party that lists ids which it does not hold learns whether others hold them."
)


class Flow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One value that a site may send in one step.

    With `at_most`, the shapes in `content` are not yet known, and only `most_bytes` binds. A `masked` value leaves
    only through a secure sum.
    """

    step: str
    name: str
    content: str
    most_bytes: int
    at_most: bool = False
    recipient: str = "the coordinator"
    protection: str = IN_TRANSIT
    masked: bool = False
    sender: str = _ANY_SITE

    def covers(self, other: Flow) -> bool:
        if self.at_most and other.most_bytes <= self.most_bytes:
            other = msgspec.structs.replace(other, content=self.content, most_bytes=self.most_bytes, at_most=True)
        return other == self

    def __str__(self) -> str:
        content = self.content
        if self.sender == _ANY_SITE:  # then it is a type, which may list thousands of tensors, and otherwise prose
            content = textwrap.shorten(content.replace(",", ", "), 240, placeholder=" ...")
        return (
            f"  {self.name}{f', from {self.sender}' * (self.sender != _ANY_SITE)}\n"
            f"    content: {'no more than ' * self.at_most}{content}\n"
            f"    size: up to {self.most_bytes:,} bytes\n"
            f"    goes to: {self.recipient}; {self.protection}"
        )


class Manifest(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A job's settings in plain values, and its flows. Parties work together only if theirs are equal."""

    settings: dict[str, Any]
    flows: tuple[Flow, ...]
    protocol: int = PROTOCOL

    @classmethod
    def between(cls, parties: Sequence[str], settings: dict[str, Any], flows: Iterable[Flow]) -> Manifest:
        """Describes a protocol between named parties. The first listens, and relays what the others send each other."""

        def as_carried(flow: Flow) -> Flow:
            if parties[0] in (flow.sender, flow.recipient):
                return flow
            protection = flow.protection.replace(IN_TRANSIT, "read in the clear there")
            return msgspec.structs.replace(flow, protection=f"{protection}; {_SEALED.format(parties[0])}")

        return cls(settings | {"between": list(parties)}, tuple(map(as_carried, flows)))

    @property
    def parties(self) -> list[str]:
        """Is empty for a job between a coordinator and any number of sites."""
        return self.settings.get("between", [])

    @property
    def _caveat(self) -> str:
        return _CAVEAT_BETWEEN if self.parties else _CAVEAT

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self, order="deterministic")).hexdigest()[:32]

    def to_json(self) -> str:
        content = {"fingerprint": self.fingerprint} | msgspec.to_builtins(self) | {"caveat": self._caveat}
        return msgspec.json.format(msgspec.json.encode(content)).decode()

    def require_fingerprint(self, approved: str) -> None:
        if approved.strip().lower() != self.fingerprint:
            raise InputError(
                f"this job's fingerprint is {self.fingerprint}, but {approved} was approved; "
                "use the approved job, or have this one reviewed"
            )

    def require_same(self, coordinators: Any) -> None:
        """Names the first difference from the coordinator's manifest, which is given as parsed JSON."""
        own = msgspec.json.decode(msgspec.json.encode(self))
        for part in ("protocol", "settings", "flows"):
            theirs = coordinators.get(part) if isinstance(coordinators, dict) else None
            for path, here, there in mismatches(own[part], theirs):
                detail = f"`{path or part}` is {here} here, but {str(there)[:200]} there"
                found = "it would send other values" if part == "flows" else detail
                runner = self.parties[0] if self.parties else "the coordinator"
                raise InputError(f"{runner} runs another job: {found}. Use the same job and version of Hansa")

    def __str__(self) -> str:
        steps = groupby(dict.fromkeys(self.flows), lambda flow: flow.step)
        senders = "The parties send" if self.parties else "A site sends"
        sections = ["\n".join([f"In {step}:", *map(str, flows)]) for step, flows in steps]
        head = f"Fingerprint: {self.fingerprint}\n{senders} these values, and nothing else."
        return "\n\n".join([head, *sections, textwrap.fill(self._caveat, 100)])


def hash_sources(files: Iterable[str | Path]) -> dict[str, str]:
    """Gives settings that change with the files' text. Neither their folder nor their line endings count."""
    hashes: dict[str, str] = {}
    for path in map(Path, files):
        if path.name in hashes:
            raise InputError(f"two source files are called {path.name}; rename one")
        try:
            hashes[path.name] = hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
        except OSError as error:
            raise InputError(f"cannot read the source file {path}: {error.strerror}") from None
    return hashes


def mismatches(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Lists where two nests of settings differ. A setting that one of them leaves out has its default there."""
    if isinstance(first, dict) and isinstance(second, dict):
        for name in first | second:
            inner = f"{path}.{name}".strip(".")
            yield from mismatches(first.get(name, "the default"), second.get(name, "the default"), inner)
    elif first != second:
        yield path, first, second
