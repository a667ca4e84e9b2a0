"""The hub's routes. A site is whoever its certificate says, and reaches only its own mailbox.

GET  /status                                 the site's notice, at once
GET  /news                                   the same, after waiting a moment for something to happen
GET  /parcels/ID?offset=                     a chunk of a question or an announcement
PUT  /answers/ID?attempt=&size=&offset=      a chunk of an answer; the response is how many bytes the hub has
POST /leave                                  the site is not to be waited for
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from aiohttp import web

from hansa.errors import HansaError
from hansa.wire.limits import CHUNK
from hansa.wire.mailboxes import Answer, Mailbox, Mailboxes

_PIECE = 2**18  # what one connection buffers


@dataclass
class Routes:
    admit: Callable[[bytes], str]
    mailboxes: Mailboxes

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        box = self._mailbox_of(request)
        if not box.admit_request():
            raise web.HTTPTooManyRequests
        try:
            return await self._route(request, box)
        except ConnectionError:
            raise web.HTTPRequestTimeout from None  # nobody hears this; the site will resume

    async def _route(self, request: web.BaseRequest, box: Mailbox) -> web.StreamResponse:
        match request.method, request.path.split("/")[1:]:
            case "GET", ["status" | "news" as kind]:
                if kind == "news":
                    await self.mailboxes.await_news(box)
                return web.Response(body=msgspec.json.encode(self.mailboxes.notice(box)))
            case "GET", ["parcels", id]:
                return await self._download(request, box, id)
            case "PUT", ["answers", id]:
                return web.Response(text=str(await self._upload(request, box, id)))
            case "POST", ["leave"]:
                box.has_left = True
                self.mailboxes.progress.set()
                return web.Response()
        raise web.HTTPNotFound

    def _mailbox_of(self, request: web.BaseRequest) -> Mailbox:
        if (site := site_of(request, self.admit)) not in self.mailboxes.of:
            raise web.HTTPForbidden(text=f"this run began without the site {site}")
        return self.mailboxes.of[site]

    async def _download(self, request: web.BaseRequest, box: Mailbox, id: str) -> web.StreamResponse:
        offered = [box.question, *self.mailboxes.announcements.values()]
        if (parcel := next((posted.parcel for posted in offered if posted and posted.id == id), None)) is None:
            raise web.HTTPGone
        if (start := _number(request, "offset")) >= parcel.size:
            raise web.HTTPBadRequest
        stop = min(start + CHUNK, parcel.size)
        if stop - start <= _PIECE:
            return web.Response(body=b"".join(parcel.pieces(start, stop, _PIECE)))
        response = web.StreamResponse(headers={"Content-Length": str(stop - start)})
        await response.prepare(request)
        for piece in parcel.pieces(start, stop, _PIECE):
            await response.write(piece)
            box.hear()
        return response

    async def _upload(self, request: web.BaseRequest, box: Mailbox, id: str) -> int:
        attempt, size, position = request.query.get("attempt", ""), _number(request, "size"), _number(request, "offset")
        if box.question is None or box.question.id != id or box.has_answered:
            raise web.HTTPGone
        if size > box.most_bytes:
            box.replace_answer(Answer(attempt, 0, None))  # so that the site is refused by name, and not waited for
            self.mailboxes.progress.set()
            raise web.HTTPRequestEntityTooLarge(box.most_bytes, size)
        if request.content_length is None or request.content_length > min(CHUNK, size - position):
            raise web.HTTPBadRequest
        # A site that restarts computes its answer again, and the bytes of two attempts must never be spliced.
        if (answer := box.answer) is None or (answer.attempt, answer.size) != (attempt, size):
            box.replace_answer(answer := Answer(attempt, size, self.mailboxes.spool))
        async for piece in request.content.iter_any():
            if box.answer is answer and answer.received == position:
                self._store(box, answer, piece)
            position += len(piece)
            box.hear()
        if answer.is_whole:
            self.mailboxes.progress.set()
        return answer.received

    def _store(self, box: Mailbox, answer: Answer, piece: bytes) -> None:
        try:
            answer.append(piece)
        except OSError as error:
            box.replace_answer(None)  # some of the piece may have been written, so the upload cannot be resumed
            self.mailboxes.fault = error
            self.mailboxes.progress.set()
            raise web.HTTPInsufficientStorage from None


def site_of(request: web.BaseRequest, admit: Callable[[bytes], str]) -> str:
    """Asks the roster at every request, so that revoking a site also ends its open connections."""
    if (tls := request.get_extra_info("ssl_object")) is None:
        raise web.HTTPRequestTimeout  # the connection has closed
    try:
        return admit(tls.getpeercert(binary_form=True))
    except HansaError as error:
        raise web.HTTPForbidden(text=str(error)) from None


def _number(request: web.BaseRequest, name: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text := request.query.get(name, "")):
        raise web.HTTPBadRequest
    return int(text)
