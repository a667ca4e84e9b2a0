"""The hub's state: what each site is asked, and how much of its answer has come. It lives on the event loop."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any

from hansa.wire.codec import MessageError, Parcel, decode_file
from hansa.wire.limits import POLL_SECONDS, REQUESTS_A_SECOND
from hansa.wire.notices import Notice, Ticket

_log = logging.getLogger("hansa")
_IN_MEMORY = 2**16  # a larger answer waits on disk
_LOOK_SECONDS = 0.1
_REMIND_SECONDS = 30.0


@dataclass(frozen=True)
class Posted:
    parcel: Parcel
    id: str = field(default_factory=lambda: secrets.token_hex(16))

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.id, self.parcel.size)


class Answer:
    """One attempt at an upload. It counts whole or not at all."""

    def __init__(self, attempt: str, size: int, spool: Path | None) -> None:
        self.attempt, self.size, self.received = attempt, size, 0
        self._file = SpooledTemporaryFile(_IN_MEMORY, dir=str(spool) if spool else None)  # noqa: SIM115

    @property
    def is_whole(self) -> bool:
        return self.received == self.size

    def append(self, piece: bytes) -> None:
        self.received += self._file.write(piece)

    def read(self) -> Any:
        if not self.size:
            raise MessageError("the message is empty, or larger than was asked for")
        with self._file as file:
            return decode_file(file, self.size)

    def discard(self) -> None:
        self._file.close()


@dataclass
class Mailbox:
    question: Posted | None = None
    most_bytes: int = 0  # of the answer
    answer: Answer | None = None
    heard: float = field(default_factory=time.monotonic)
    has_left: bool = False
    news: asyncio.Event = field(default_factory=asyncio.Event)
    _allowance: float = REQUESTS_A_SECOND

    @property
    def has_answered(self) -> bool:
        return self.answer is not None and self.answer.is_whole

    def hear(self) -> None:
        now = time.monotonic()
        self._allowance = min(REQUESTS_A_SECOND, self._allowance + (now - self.heard) * REQUESTS_A_SECOND)
        self.heard, self.has_left = now, False

    def admit_request(self) -> bool:
        """Notes a sign of life, and says whether the site keeps to its rate."""
        self.hear()
        if within_rate := self._allowance >= 1:
            self._allowance -= 1
        return within_rate

    def replace_answer(self, answer: Answer | None) -> None:
        if self.answer:
            self.answer.discard()
        self.answer = answer


class Mailboxes:
    """A site counts as gone once it has left, or has been silent for `patience` seconds."""

    def __init__(self, sites: Iterable[str], patience: float, spool: Path | None) -> None:
        self.of = {site: Mailbox() for site in sites}
        self.patience, self.spool = patience, spool
        self.announcements: dict[str, Posted] = {}
        self.stopped: str | None = None
        self.progress = asyncio.Event()

    def notice(self, box: Mailbox) -> Notice:
        question = box.question.ticket if box.question and not box.has_answered else None
        return Notice(question, {name: posted.ticket for name, posted in self.announcements.items()}, self.stopped)

    async def await_news(self, box: Mailbox) -> None:
        if not (self.stopped or (box.question and not box.has_answered)):
            await _wait(box.news, POLL_SECONDS)
        box.news.clear()

    async def announce(self, name: str, parcel: Parcel) -> None:
        self.announcements[name] = Posted(parcel)
        self._wake_all()

    async def ask(
        self, questions: Mapping[str, Parcel], most_bytes: int, quorum: int, deadline: float | None
    ) -> dict[str, Answer]:
        """Waits for every site or, once `quorum` have answered, for those not gone. The deadline ends all waiting."""
        boxes = {site: self.of[site] for site in questions}
        for site, box in boxes.items():
            box.question, box.most_bytes = Posted(questions[site]), most_bytes
            box.news.set()
        try:
            await self._await_answers(boxes, quorum, math.inf if deadline is None else deadline)
            answers = {site: box.answer for site, box in boxes.items() if box.answer and box.answer.is_whole}
            for site in answers:
                boxes[site].answer = None
            return answers
        finally:
            for box in boxes.values():
                box.question = None
                box.replace_answer(None)

    async def see_off(self, stopped: str | None, seconds: float) -> list[str]:
        """Gives the sites time to hear the last news, and names those that may not have."""
        self.stopped, end = stopped, time.monotonic() + seconds
        self._wake_all()
        while time.monotonic() < end and not all(map(self._is_gone, self.of.values())):
            await _wait(self.progress, _LOOK_SECONDS)
        return [site for site, box in self.of.items() if not box.has_left]

    async def _await_answers(self, boxes: Mapping[str, Mailbox], quorum: int, deadline: float) -> None:
        began = reminded = time.monotonic()
        while (missing := [site for site, box in boxes.items() if not box.has_answered]) and (
            (now := time.monotonic()) - began < deadline
        ):
            if len(boxes) - len(missing) >= quorum and all(self._is_gone(boxes[site]) for site in missing):
                return
            if now - reminded > _REMIND_SECONDS:
                _log.warning("still waiting for %s%s", ", ".join(missing[:10]), ", ..." * (len(missing) > 10))
                reminded = now
            await _wait(self.progress, _LOOK_SECONDS)

    def _is_gone(self, box: Mailbox) -> bool:
        return box.has_left or time.monotonic() - box.heard > self.patience

    def _wake_all(self) -> None:
        for box in self.of.values():
            box.news.set()


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()
