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


@in_loop
async def test_the_client_hears_from_the_shield_until_vllm_has_caught_up_and_no_longer():
    events, caught_up, may_end = written(CHAT, 0), asyncio.Event(), asyncio.Event()

    async def catch_up(request):
        response, again = web.StreamResponse(headers=SSE), written(CHAT, 1)
        await response.prepare(request)
        await response.write(again[0])
        await caught_up.wait()
        await response.write(b"".join(again[1:3]))
        await may_end.wait()
        await response.write(b"".join(again[3:]))
        return response

    async with rig(None, limits=ShieldLimits(keep_alive_seconds=0.01)) as r:
        await r.up(stalls_after(noted(events)[:2], []), HOOKED)
        async with r.session.post(r.url + CHAT, json={"stream": True}) as answer:
            await answer.content.readuntil(events[1])
            await r.die()
            await r.up(catch_up, HOOKED)
            await r.until_count("continued", 1)
            answer.content.read_nowait()
            for _ in range(5):
                await asyncio.wait_for(answer.content.readuntil(b": keep-alive\n\n"), 10)
            caught_up.set()
            await answer.content.readuntil(events[2])
            asyncio.get_running_loop().call_later(0.1, may_end.set)
            assert await answer.read() == b"".join(events[3:])


@in_loop
async def test_a_journal_that_is_dropped_leaves_its_room_to_other_streams():
    events, grows = written(CHAT, 0), asyncio.Event()
    large = [b": vguard [0,%b]\n%b" % (b"1" * 100_000, each) for each in events]

    async def outgrow_the_room(request):
        response = web.StreamResponse(headers=SSE)
        await response.prepare(request)
        await response.write(large[0])
        await grows.wait()
        await response.write(large[1])
        await asyncio.Event().wait()

    async with rig(None, limits=ShieldLimits(kept_bytes=150_000)) as r:
        await r.up(outgrow_the_room, HOOKED)
        async with r.session.post(r.url + CHAT, json={"stream": True}) as dropped:
            await dropped.content.readuntil(events[0])
            grows.set()
            await dropped.content.readuntil(events[1])
            r.handler = stalls_after(large[:1], [])
            async with r.session.post(r.url + CHAT, json={"stream": True}) as kept:
                await kept.content.readuntil(events[0])
                await r.die()
                await r.up(lambda request: send_events(request, written(CHAT, 1)), HOOKED)
                assert (await kept.read()).replace(b": keep-alive\n\n", b"") == b"".join(events[1:])
            assert b"no room to keep its output" in await dropped.read()


@in_loop
async def test_the_error_event_of_a_response_has_the_next_sequence_number():
    async with rig(None) as r:
        got, _ = await through_a_crash(r, RESPONSES, noted(written(RESPONSES, 0))[:5], ServerTraits())
        assert json.loads(got.partition(b"event: error\ndata: ")[2])["sequence_number"] == 5
