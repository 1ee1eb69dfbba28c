"""Load that bare vLLM carries, and trouble of the shield's own."""

import asyncio
import json
import os
import resource
import signal
import socket

import pytest
from aiohttp import web

from tests.shield.proxy.test_carrying import ASK, STREAM, TEXT, hang, text_of
from tests.shield.proxy.test_passing import MIB
from tests.shield.rig import in_loop, rig, send_events, talk, until
from tests.standin import toy_model
from vguard.shield.config import CorsConfig, ServerTraits, ShieldLimits

HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def assert_no_alarm(r):
    assert (r.shield.counts["held"], r.shield.counts["replayed"]) == (0, 0)


@in_loop
async def test_connections_kept_for_a_next_request_leave_places_for_new_clients():
    async with rig(limits=ShieldLimits(connections=8, idle_seconds=600, crowded_idle_seconds=600)) as r:
        answers = await asyncio.gather(*(r.ask(body) for body in (ASK, STREAM) * 20))
        assert {answer.status for answer in answers} == {200}
        reader, writer = await r.connect(HEALTH)
        assert b" 200 " in await reader.readline()
        writer.close()


@in_loop
async def test_silent_connections_give_way_to_a_client_in_the_listen_queue():
    async with rig(limits=ShieldLimits(connections=4, idle_seconds=600, crowded_idle_seconds=0.5)) as r:
        silent = [await r.connect() for _ in range(4)]
        reader, writer = await r.connect(HEALTH)
        assert b" 200 " in await reader.readline()
        assert await silent[0][0].read() == b""
        for _, each in (*silent, (reader, writer)):
            each.close()


@in_loop
async def test_a_probe_passes_the_requests_that_wait_to_be_forwarded():
    finish = asyncio.Event()

    async def slowly(request):
        await finish.wait()
        return await talk(request)

    async with rig(slowly, limits=ShieldLimits(connections=8, forwarded=2)) as r:
        asked = [r.ask(ASK) for _ in range(5)]
        await until(lambda: len(r.paths) == 2, "two requests")
        assert ((await r.ask(path="/health", method="GET")).status, len(r.paths)) == (200, 2)
        finish.set()
        assert [text_of(await each) for each in asked] == [TEXT] * 5


@in_loop
async def test_running_out_of_descriptors_is_no_death():
    async with rig(upstream_idle_seconds=0) as r:
        usual = resource.prlimit(r.shield.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(r.shield.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
        asked = [r.ask(ASK) for _ in range(3)]  # one has an open connection, and the others must be accepted
        assert not (await asyncio.wait(asked, timeout=0.5))[0]
        resource.prlimit(r.shield.pid, resource.RLIMIT_NOFILE, usual)
        assert [text_of(await each) for each in asked] == [TEXT] * 3
        await r.shield.close()  # which brings the last counts
        assert_no_alarm(r)


@in_loop
async def test_a_full_backlog_is_no_death():
    async with rig(None) as r:
        with socket.socket(socket.AF_UNIX) as busy:
            busy.bind(r.address)
            busy.listen(1)
            r.shield.up(ServerTraits())
            while (await asyncio.wait([health := r.ask(path="/health", method="GET")], timeout=0.5))[0]:
                assert health.result().status == 503  # the proxy has not heard yet that vLLM is up
            asked = [r.ask(ASK) for _ in range(20)]
            assert not (await asyncio.wait([health, *asked], timeout=0.5))[0]
            await r.accept_on(busy.dup())
            assert [text_of(await each) for each in asked] == [TEXT] * 20
            assert (await health).status == 200
            await r.shield.close()
        assert_no_alarm(r)


@pytest.mark.parametrize("length_is_known", [True, False])
@in_loop
async def test_of_large_bodies_that_arrive_together_those_that_fit_are_replayed(length_is_known):
    arrived, body = [], json.dumps({"input": "x" * MIB}).encode()

    async def take_and_hang(request):
        arrived.append(len(await request.read()))
        await hang(request)

    async def in_step():
        for start in range(0, len(body), 2**16):
            yield body[start : start + 2**16]
            await asyncio.sleep(0.01)

    async with rig(take_and_hang, limits=ShieldLimits(kept_bytes=6 * len(body))) as r:
        headers = {"Content-Length": str(len(body))} if length_is_known else {}
        asked = [r.ask(path="/v1/embeddings", data=in_step(), headers=headers) for _ in range(10)]
        await until(lambda: len(arrived) == 10, "every body")
        small = r.ask(ASK)
        await until(lambda: len(arrived) == 11, "the small request")
        await r.die()
        await r.up()
        assert sorted([(await each).status for each in asked]) == [200] * 6 + [502] * 4
        assert text_of(await small) == TEXT


@in_loop
async def test_a_slow_but_steady_reader_gets_everything():
    async def large(request):
        return web.Response(body=bytes(12 * MIB))

    async with rig(large, limits=ShieldLimits(stall_seconds=2, unread_seconds=2)) as r:
        loop = asyncio.get_running_loop()
        with socket.socket() as slow:
            slow.setblocking(False)
            slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
            await loop.sock_connect(slow, ("127.0.0.1", int(r.url.rpartition(":")[2])))
            await loop.sock_sendall(slow, b"GET /file HTTP/1.0\r\n\r\n")
            got, hurry_at = bytearray(), loop.time() + 4.5
            while data := await loop.sock_recv(slow, 4096 if loop.time() < hurry_at else MIB):
                got += data
                await asyncio.sleep(0.05 if loop.time() < hurry_at else 0)
        assert len(got.partition(b"\r\n\r\n")[2]) == 12 * MIB


@in_loop
async def test_a_reader_that_lags_behind_a_whole_restart_meets_an_ordinary_cut():
    is_backed_up = asyncio.Event()

    async def flood(request):
        response = await send_events(request, [])
        while True:
            writing = asyncio.create_task(response.write(b"data: " + b"x" * 60000 + b"\n\n"))
            if not (await asyncio.wait([writing], timeout=0.3))[0]:
                is_backed_up.set()
            await writing

    async with rig(flood) as r:
        lagging = await r.session.post(r.url + "/v1/messages", json=STREAM)
        await is_backed_up.wait()
        await r.die()
        await r.up()
        assert b"stream_interrupted" in (await lagging.read())[-1000:]


@in_loop
async def test_the_shields_own_answers_follow_vllms_cors_settings():
    async with rig(None, cors=CorsConfig(("https://app.example",))) as r:
        for origin, allowed in (("https://app.example", "https://app.example"), ("https://other.example", None)):
            answer = await r.ask(path="/health", method="GET", headers={"Origin": origin})
            assert (answer.status, answer.headers.get("Access-Control-Allow-Origin")) == (503, allowed)


@in_loop
async def test_streams_that_cannot_be_saved_are_counted_also_when_the_proxy_dies():
    async def begin_and_hang(request):
        await send_events(request, [next(toy_model.events(await request.json()))])
        await hang(request)

    async with rig(begin_and_hang) as r:
        seeded = await r.session.post(r.url + "/v1/completions", json={**STREAM, "seed": 1})
        plain = await r.session.post(r.url + "/v1/completions", json=STREAM)
        await r.die()
        assert b"stream_interrupted" in await seeded.read()
        await r.until_count("streams_lost", 1)
        os.kill(r.shield.pid, signal.SIGKILL)
        await r.until_count("streams_lost", 2)
        plain.close()
