"""Carries a stream's journal to the shield and back. `shield/streams/journal.py` is the other end.

Only a request with the header `x-vguard-resume: KEY LENGTH` is touched. The first LENGTH bytes of its body are the
journal so far. New entries go out as a comment line ahead of the first event that depends on them. This happens
outside all of vLLM's middleware, which therefore sees the client's request and vLLM's answer as they are.
"""

from __future__ import annotations

import contextlib
import functools
import hmac
import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_HEADER = b"x-vguard-resume"


class Recorder:
    """Of one HTTP request."""

    def __init__(self, send: Send) -> None:
        self.earlier: dict[int, list[Any]] = {}  # the journal so far, for each of the request's prompts
        self.prompts = 0
        self.is_open = True
        self._send = send
        self.entries: list[str] = []  # in JSON, and not yet sent
        self._notice = b""
        self._between_events = False

    def notify(self, kind: str, text: str) -> None:
        """Ends the journal, so only the first notice counts."""
        if self.is_open:
            self._notice, self.is_open = f": vguard-{kind} {text}\n\n".encode(), False

    async def send(self, message: Message) -> None:
        if body := message.get("body"):
            if self._between_events:
                message = {**message, "body": self._unsent() + body}
                is_whole = body[-2:] == b"\n\n" and body[-3:] != b"\n\n\n"  # a third would begin the next event
                self._between_events = is_whole and message.get("more_body", False)
            if not self._between_events:  # a middleware cuts the events up, and a journal must have no gaps
                self.is_open = False
        elif message["type"] == "http.response.start":
            headers = {name.lower(): value for name, value in message.get("headers", ())}
            is_plain = message["status"] == 200 and not {b"content-encoding", b"content-length"} & headers.keys()
            self._between_events = is_plain and headers.get(b"content-type", b"").startswith(b"text/event-stream")
        await self._send(message)

    def _unsent(self) -> bytes:
        unsent, self._notice = self._notice, b""
        if self.entries:
            unsent += b": vguard %b\n" % ",".join(self.entries).encode()
            self.entries.clear()
        return unsent

    async def send_notice(self) -> None:
        """Some routes answer a failure by closing the connection."""
        if self._between_events and self._notice:
            await self._send({"type": "http.response.body", "body": self._notice, "more_body": True})

    def close(self) -> None:
        """A task that vLLM began during the request may keep this object for ever."""
        self.is_open, self.earlier, self.entries = False, {}, []


RECORDER: ContextVar[Recorder | None] = ContextVar("vguard_recorder", default=None)


def wrap(app: Any, key: str, at_start: Callable[[Any], None]) -> None:
    call, secret = app.__call__, key.encode()

    @functools.wraps(call)
    async def call_with_journal(self: Any, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            at_start(self)
        length = _journal_length(scope, secret)
        if length is None:
            return await call(self, scope, receive, send)  # type: ignore[no-any-return]
        recorder = Recorder(send)
        scope["headers"] = [pair for pair in scope["headers"] if pair[0] != _HEADER]
        if length:
            receive = await _take_journal(scope, receive, length, recorder)
        token = RECORDER.set(recorder)
        try:
            return await call(self, scope, receive, recorder.send)  # type: ignore[no-any-return]
        except Exception:
            with contextlib.suppress(Exception):
                await recorder.send_notice()
            raise
        finally:
            recorder.close()
            RECORDER.reset(token)

    app.__call__ = call_with_journal


def _journal_length(scope: Message, secret: bytes) -> int | None:
    """None unless the shield has sent this request."""
    for name, value in scope.get("headers", ()):
        if name == _HEADER:
            given, _, length = value.partition(b" ")
            if hmac.compare_digest(given, secret):
                return int(length)
    return None


async def _take_journal(scope: Message, receive: Receive, length: int, recorder: Recorder) -> Receive:
    """Returns what gives vLLM the rest of the body, which is the client's."""
    data = bytearray()
    message: Message = {"more_body": True}
    while len(data) < length and message.get("more_body"):
        message = await receive()
        data += message.get("body", b"")
    if len(data) >= length:  # or else the shield has hung up
        for prompt, *entry in json.loads(b"[%b]" % bytes(data[:length])):
            recorder.earlier.setdefault(prompt, []).append(entry)
    scope["headers"] = [
        (name, b"%d" % (int(value) - length) if name == b"content-length" else value)
        for name, value in scope["headers"]
    ]
    unread = [{**message, "body": bytes(data[length:])}]

    async def receive_rest() -> Message:
        return unread.pop() if unread else await receive()

    return receive_rest
