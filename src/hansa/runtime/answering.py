"""A site's side of an exchange, with no network: from a question to the message that the gate lets out."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from hansa.core.computation import Computation
from hansa.core.graph import Guard
from hansa.core.plain import from_plain, to_plain
from hansa.core.steps import Host
from hansa.errors import DefinitionError, HansaError, InputError
from hansa.runtime.flows import RECEIPT, Step, most_bytes, steps_of
from hansa.runtime.keeping import Keeping, LostStateError
from hansa.runtime.messages import Outcome, Question, Token, parsed
from hansa.wire.codec import Parcel
from hansa.wire.gate import Gate, GateError

_log = logging.getLogger("hansa")
_ENVELOPE_BYTES = 2**16  # of a question, beyond its values


class RefusalError(InputError):
    """The coordinator asked for something that this site's job does not have."""


@dataclass
class _OwnHost(Host):
    site: str = ""

    def name(self, client: int) -> str:
        return self.site


class Answering:
    """Runs only exchanges that the site derived itself. `failure` is the error behind the last answer, if any."""

    def __init__(self, site: str, gate: Gate, keeping: Keeping, device: torch.device) -> None:
        self._gate, self._keeping, self._host = gate, keeping, _OwnHost(device, site=site)
        self._offered: dict[str, tuple[Step, Mapping[str, Any]]] = {}
        self.most_bytes = _ENVELOPE_BYTES  # of a question
        self.failure: Exception | None = None

    def offer(self, computations: Mapping[str, Computation], data: Mapping[str, Any]) -> None:
        """Adds to what is offered. Earlier offers stand, as a coordinator that restarts may go through them again."""
        steps = list(steps_of(computations))
        if len({step.exchange.fingerprint for step in steps}) < len(steps):
            raise DefinitionError("two exchanges look alike to a coordinator; give their functions different names")
        for step in steps:
            self._gate.require_listed(step.flows)
            self._offered[step.exchange.fingerprint] = step, data
            received = [node.member for node in step.exchange.message + step.exchange.reads if node is not step.data]
            self.most_bytes = max(self.most_bytes, _ENVELOPE_BYTES + most_bytes(received))

    def answer(self, plain: Any) -> Parcel:
        try:
            parcel, self.failure = self._work(_question(plain)), None
        except Exception as error:
            # Its text may quote a row, so it goes to this site's log and no further.
            _log.error("%s", error, exc_info=_outcome_of(error) is Outcome.FAILED)
            parcel, self.failure = self._receipt(_outcome_of(error)), error
        return parcel

    def _work(self, question: Question) -> Parcel:
        if question.exchange not in self._offered:
            raise RefusalError("the coordinator asked for a step that is not part of this site's job")
        step, data = self._offered[question.exchange]
        if question.data not in data:
            return self._receipt(Outcome.NO_DATA)
        exchange = step.exchange
        message, held = self._arguments(step, question, data[question.data])
        self._keeping.prune(question.needed)
        outcome = exchange.contribute(self._host, message, question.client, held)
        if isinstance(outcome, Guard):
            return self._receipt(Outcome.WITHDRAWN + exchange.guards.index(outcome))
        sent = [to_plain(*pair) for pair in zip(exchange.sent_types, outcome.sent, strict=True)]
        kept = [to_plain(node.member, value) for node, value in zip(exchange.keeps, outcome.kept, strict=True)]
        version = self._keeping.store(kept) if kept else 0
        return self._gate.release([RECEIPT, *step.flows], [[int(Outcome.DONE), version], *sent])

    def _arguments(self, step: Step, question: Question, data: Any) -> tuple[list[Any], list[Any]]:
        try:
            pairs = zip(step.exchange.message, question.message, strict=True)
            return [from_plain(node.member, plain) for node, plain in pairs], [*self._held(step, question, data)]
        except LostStateError:
            raise
        except (ValueError, IndexError) as error:
            raise RefusalError(f"the coordinator's question does not fit {step.name}: {error}") from None

    def _held(self, step: Step, question: Question, data: Any) -> Iterator[Any]:
        load = cache(self._keeping.load)
        for node, given in zip(step.exchange.reads, question.held, strict=True):
            if node is step.data and given is None:
                yield data
            elif node is not step.data and isinstance(given, tuple):
                yield from_plain(node.member, given[0])
            elif node is not step.data and (token := Token.parse(given)):
                yield from_plain(node.member, load(token.version)[token.position])
            else:
                raise InputError("it puts the site's data in another place")

    def _receipt(self, code: int) -> Parcel:
        return self._gate.release([RECEIPT], [[int(code), 0]])


def _question(plain: Any) -> Question:
    try:
        return parsed(plain, Question)
    except HansaError:
        raise RefusalError("the coordinator's question is malformed; use the same version of Hansa") from None


def _outcome_of(error: Exception) -> Outcome:
    if isinstance(error, RefusalError | GateError):
        return Outcome.REFUSED
    if isinstance(error, LostStateError):
        return Outcome.LOST_STATE
    return Outcome.BAD_DATA if isinstance(error, InputError) else Outcome.FAILED
