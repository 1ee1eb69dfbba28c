"""The client's side of one request: its body coming in, and the answer going out."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from vguard.releases.routes import RESPONSES
from vguard.shield.config import ProxyConfig
from vguard.shield.protocol.errors import ShieldError
from vguard.shield.proxy import access
from vguard.shield.proxy.upstream import READ_BYTES

_SMALL_BYTES = 64 * 2**10  # part of what each connection is allowed, so large bodies cannot crowd out small ones


class ClientGone(Exception):
    """The client has disconnected. Not an OSError, which would be taken for a failure of vLLM."""


@dataclass
class RequestBudget:
    """What is still free for requests that are kept."""

    places: int
    size: int
    overflow: int  # for the beginnings of bodies that turned out not to fit, until they have gone to vLLM


class Client:
    def __init__(
        self,
        request: web.BaseRequest,
        route: str,
        config: ProxyConfig,
        room: RequestBudget,
        may_keep_alive: Callable[[], bool],
    ) -> None:
        self.request = request
        self.route = route
        self.room = room
        self.headers = access.forwarded(
            access.end_to_end(request.headers.items()), request.remote or None, request.scheme, config.trusted_proxies
        )
        self.body: bytes | None = None if request.body_exists else b""  # once all of it is kept
        self.spent = False  # some of the body has gone to vLLM and was not kept
        self.upload_failed = False
        self.response: web.StreamResponse | None = None  # once its status has been sent
        self._limits = config.limits
        self._cors = config.cors
        self._may_keep_alive = may_keep_alive
        self._beginning = bytearray()
        self._taken = self._overflowed = 0
        self._invited = False
        self._numbered_events = 0

    def reserve(self, size: int) -> bool:
        """Makes room to keep this many bytes of the request in all."""
        more = size - self._taken if size > _SMALL_BYTES else 0
        if more > self.room.size:
            return False
        if more > 0:
            self.room.size -= more
            self._taken = size
        return True

    def release(self) -> None:
        self.room.size += self._taken
        self.room.overflow += self._overflowed
        self._taken = self._overflowed = 0

    async def keep_body(self) -> None:
        """Reads the body if the limits allow. If they do not, `body` stays None and `upload` can still pass it on."""
        if self.body is not None or self.spent or self._beginning:
            return
        # All at once: bodies that arrive together would each take a part of the room, and none would fit.
        announced = self.request.content_length or 0
        if announced > self._limits.body_bytes or not self.reserve(announced):
            return
        while data := await self._read():
            self._beginning += data
            if len(self._beginning) > self._limits.body_bytes or not self.reserve(len(self._beginning)):
                self._overflow()
                return
        self.body, self._beginning = bytes(self._beginning), bytearray()

    def _overflow(self) -> None:
        """Leaves this body's room to the others of unknown length that are still arriving."""
        if self._taken <= self.room.overflow:
            self.room.overflow -= self._taken
            self.room.size += self._taken
            self._taken, self._overflowed = 0, self._taken

    async def upload(self) -> AsyncIterator[bytes]:
        self.spent = True
        beginning, self._beginning = self._beginning, bytearray()
        async for data in in_slices(beginning):
            yield data
        del beginning
        self.release()
        while data := await self._read():
            yield data

    async def _read(self) -> bytes:
        request = self.request
        timer = None
        try:
            if not self._invited and request.headers.get("Expect", "").lower() == "100-continue":
                self._invited = True
                if request.transport and request.version >= aiohttp.HttpVersion11:
                    request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if not request.content.is_eof():
                timer = asyncio.get_running_loop().call_later(self._limits.stall_seconds, self.drop)
            return await request.content.readany()
        except Exception as error:  # a reset, or a body that is not valid HTTP
            self.upload_failed = True
            raise ClientGone from error
        finally:
            if timer:
                timer.cancel()

    def drop(self) -> None:
        if self.request.transport:
            self.request.transport.abort()

    async def begin(self, answer: aiohttp.ClientResponse, *, same_length: bool = True) -> None:
        """Sends vLLM's status and headers, unless those of an earlier answer have been sent."""
        if self.response is not None:
            return
        headers = access.end_to_end(answer.headers.items())
        self.response = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
        if not same_length:
            self.response.content_length = None
        if self.request.version < aiohttp.HttpVersion11 and self.response.content_length is None:
            self.response.force_close()  # nothing else tells such a client that the body has ended
        if not self._may_keep_alive():
            self.response.force_close()
        try:
            await self.response.prepare(self.request)
        except ConnectionError as error:
            raise ClientGone from error

    async def write(self, data: bytes) -> None:
        assert self.response is not None
        if self.route == RESPONSES:
            self._numbered_events += data.count(b"\ndata:")
        try:
            await self.response.write(data)
        except ConnectionError as error:
            raise ClientGone from error

    async def fail(self, failure: ShieldError) -> web.StreamResponse:
        if self.response is None:
            headers = access.cors_headers(self._cors, self.request.headers.get("Origin"))
            if failure.status == 503:
                headers["Retry-After"] = str(self._limits.retry_after_seconds)
            return web.Response(
                status=failure.status, body=failure.body(), content_type="application/json", headers=headers
            )
        if self.response.content_type == "text/event-stream" and self.response.content_length is None:
            await self.write(failure.event(self.route, self._numbered_events))
        else:
            self.drop()  # the only way left to say that the body is incomplete
        return self.response


async def in_slices(data: bytes | bytearray) -> AsyncIterator[bytes]:
    """Written at once, a large body would be copied whole into the connection's buffer."""
    for start in range(0, len(data), READ_BYTES):
        yield bytes(data[start : start + READ_BYTES])
