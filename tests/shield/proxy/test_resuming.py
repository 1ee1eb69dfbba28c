"""Resuming from the hook's journal, through the real proxy process."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.shield.rig import SSE, in_loop, rig, send_events
from tests.shield.streams.test_journal import HOOKED, noted, written
from vguard.releases.routes import CHAT, MESSAGES, RESPONSES
from vguard.shield.config import ServerTraits, ShieldLimits
from vguard.shield.streams.journal import HEADER


def stalls_after(events, seen):
    async def handle(request):
        seen.append((request.headers.getall(HEADER), await request.read()))
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        await response.write(b"".join(events))
        await asyncio.Event().wait()

    return handle


async def through_a_crash(r, route, events, traits=HOOKED, fields=None, headers=None):
    """What the client reads if vLLM dies after these events; and the header and the body of each send."""
    seen = []

    async def finish(request):
        seen.append((request.headers.getall(HEADER), await request.read()))
        return await send_events(request, written(route, 1))

    await r.up(stalls_after(events, seen), HOOKED)
    async with r.session.post(r.url + route, json={"stream": True, **(fields or {})}, headers=headers) as answer:
        got = b""
        while got.count(b"\n\n") < len(events):
            got += await answer.content.readany()
        await r.die()
        await r.up(finish, traits)
        got += await answer.read()
    return got.replace(b": keep-alive\n\n", b""), seen


@in_loop
async def test_only_the_shield_asks_for_a_resume_with_the_key_of_the_start_that_serves():
    async with rig(None) as r:
        cut, next_start = noted(written(MESSAGES, 0))[:4], ServerTraits(resume_key="next")
        got, seen = await through_a_crash(r, MESSAGES, cut, next_start, headers={HEADER: "secret 3"})
        assert got == b"".join(written(MESSAGES, 0))
        request = b'{"stream": true}'
        assert seen == [(["secret 0"], request), (["next 23"], b"[0,0],[0,1],[0,2],[0,3]" + request)]
        await r.until_count("continued", 1)


@pytest.mark.parametrize(
    ("route", "options", "why"),
    [
        (CHAT, {"traits": ServerTraits()}, "hook is no longer in force"),
        (CHAT, {"traits": ServerTraits(resume_key="secret", model="another")}, "serves another model"),
        (RESPONSES, {"fields": {"tools": [{"type": "web_search_preview"}]}}, "depends on state in the server"),
        (MESSAGES, {}, "no room to keep its output"),
    ],
)
@in_loop
async def test_a_stream_that_cannot_be_resumed_ends_with_the_error_event_of_its_route(route, options, why):
    async with rig(None, limits=ShieldLimits(body_bytes=1000)) as r:
        first = written(route, 0)[0]
        journal = b"[0,%b]" % (b"1" * (1000 if route == MESSAGES else 1))
        got, seen = await through_a_crash(r, route, [b": vguard %b\n%b" % (journal, first)], **options)
        assert got.startswith(first + (b"data: " if route == CHAT else b"event: error\ndata: "))
        error = json.loads(got[len(first) :].partition(b"data: ")[2].partition(b"\n")[0])["error"]
        assert error["code"] == "stream_interrupted" and why in error["message"]
        assert len(seen) == 1
        await r.until_count("streams_lost", 1)
