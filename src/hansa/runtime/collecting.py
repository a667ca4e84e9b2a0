"""The coordinator's side of an exchange: each site's answer is checked, and then added whole or not at all."""

import logging
from typing import Any

from hansa.core.exchange import Exchange, Reply
from hansa.core.plain import from_plain
from hansa.core.steps import Host
from hansa.errors import ClientError, HansaError, InputError
from hansa.runtime.messages import Natural, Outcome, Token, parsed
from hansa.wire.codec import MessageError
from hansa.wire.mailboxes import Answer

_log = logging.getLogger("hansa")
_FAILURES: dict[int, tuple[type[HansaError], str]] = {
    Outcome.FAILED: (ClientError, "failed; the error is in its own log"),
    Outcome.BAD_DATA: (InputError, "cannot use its data; the reason is in its own log"),
    Outcome.LOST_STATE: (ClientError, "has lost the state that it kept"),
    Outcome.REFUSED: (ClientError, "refused the step, which is not on its manifest"),
}


class Collection:
    """Holds the totals and one answer at a time. Sites are added in a fixed order, so that sums repeat bit for bit."""

    def __init__(self, exchange: Exchange, host: Host, data: str) -> None:
        self._exchange, self._host, self._data = exchange, host, data
        self.reply = Reply([node.op.zero() for node in exchange.reductions], notes=host.notes)
        self.versions: dict[int, int] = {}
        self.failures: list[HansaError] = []

    def add(self, client: int, answer: Answer | None) -> None:
        if answer is None:
            self.reply.absent[client] = "no answer"
            return
        try:
            code, version, values = self._checked(client, answer.read())
        except (MessageError, InputError) as error:
            self.reply.absent[client] = f"refused: {error}"
            _log.warning("the answer of site %s is refused: %s", self._host.name(client), error)
            return
        if code != Outcome.DONE:
            self._excuse(client, code)
            return
        self._exchange.accumulate(self._host, self.reply.totals, client, values)
        if self._exchange.keeps:
            self.versions[client] = version
            self.reply.kept[client] = [str(Token(version, position)) for position in range(len(self._exchange.keeps))]

    def _checked(self, client: int, plain: Any) -> tuple[int, int, list[Any]]:
        if not (isinstance(plain, list) and plain):
            raise InputError("the message has the wrong structure")
        (code, version), sent = parsed(plain[0], tuple[Natural, Natural]), plain[1:]
        if not (code <= Outcome.REFUSED or 0 <= code - Outcome.WITHDRAWN < len(self._exchange.guards)):
            raise InputError("its code is unknown")
        if code != Outcome.DONE:
            return code, version, []
        if len(sent) != len(self._exchange.reductions):
            raise InputError("it has the wrong number of values")
        values = list(map(from_plain, self._exchange.sent_types, sent))
        for node, total, value in zip(self._exchange.reductions, self.reply.totals, values, strict=True):
            node.op.check(total, value)
        return code, version, values

    def _excuse(self, client: int, code: int) -> None:
        if code in _FAILURES:
            kind, reason = _FAILURES[code]
            self.failures.append(kind(f"site {self._host.name(client)} {reason}"))
        elif code == Outcome.NO_DATA:
            reason = f"no {self._data} data"
        else:
            reason = self._exchange.guards[code - Outcome.WITHDRAWN].reason
        self.reply.absent[client] = reason
