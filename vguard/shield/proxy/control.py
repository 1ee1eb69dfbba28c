"""Sends one of the shield's own control requests, and discards the answer."""

import time

import aiohttp

from vguard.shield.protocol.errors import DeathSign, sign_in_answer
from vguard.shield.proxy.experiments import ControlRequest
from vguard.shield.proxy.upstream import BROKEN, Upstream
from vguard.shield.streams.stream import Stream

_TIMEOUT = aiohttp.ClientTimeout(total=120)
_NOT_COPIED = ("content-length", "accept-encoding", "x-request-id")


async def run_control(upstream: Upstream, control: ControlRequest) -> DeathSign | None:
    """None if the engine served it. It carries the headers of the request that it was made from, and so its key."""
    headers = [(name, value) for name, value in control.headers if name.lower() not in _NOT_COPIED]
    enough_at = time.monotonic() + control.enough_seconds
    try:
        async with upstream.fresh.post(
            upstream.url(control.route), headers=headers, data=control.body, allow_redirects=False, timeout=_TIMEOUT
        ) as answer:
            if answer.status != 200 or answer.content_type != "text/event-stream":
                sign = sign_in_answer(answer.status, await answer.content.readany())
                return sign or (None if answer.status == 200 else DeathSign.FAINT)
            stream = Stream("it is a control", b"")
            async for data in answer.content.iter_any():
                stream.feed(data)
                if stream.sign or (stream.seen and time.monotonic() >= enough_at):
                    break
            return stream.sign or (None if stream.seen else DeathSign.LIKELY)
    except BROKEN:
        return DeathSign.STRONG
