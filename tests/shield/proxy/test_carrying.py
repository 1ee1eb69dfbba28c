"""Holding, replaying and continuing, through the real proxy process."""

import asyncio
import itertools
import json
import os
import resource
import signal

import aiohttp
import pytest
from aiohttp import web

from tests.shield.proxy.test_passing import MIB, peak_memory
from tests.shield.reading import read
from tests.shield.rig import in_loop, rig, send_events, talk, until
from tests.standin import toy_model
from vguard.shield.config import ShieldLimits
from vguard.shield.link import MAX_FAILURES

ASK = {"prompt": "Hi", "max_tokens": 30, "temperature": 0}
STREAM = {**ASK, "stream": True, "stream_options": {"include_usage": True}}
TEXT = toy_model.answer(ASK)["choices"][0]["text"]
DONE = b"data: [DONE]\n\n"
OLD = {"object": "error", "message": "EngineCore encountered an issue.", "code": 400}
NEW = {"error": {"message": "The server had an error while processing your request.", "code": 500}}
ABORT = {"id": "x", "object": "text_completion", "choices": [{"text": "", "finish_reason": "abort"}]}


def text_of(answer):
    assert answer.status == 200, answer.data
    return json.loads(answer.data)["choices"][0]["text"]


def assert_unavailable(answer):
    assert (answer.status, answer.headers["Retry-After"]) == (503, "10")
    assert json.loads(answer.data)["error"]["code"] == "engine_unavailable"


async def hang(request):
    await asyncio.Event().wait()


@in_loop
async def test_requests_wait_for_vllm_while_health_tells_the_truth_and_the_key_comes_first():
    key = {"Authorization": "Bearer k"}
    async with rig(None, api_keys=("k",), limits=ShieldLimits(hold_count=10)) as r:
        for path in ("/health", "/ping", "/metrics"):
            assert_unavailable(await r.ask(path=path, method="GET"))
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            answer = await r.ask(ASK, headers=headers)
            assert (answer.status, json.loads(answer.data)) == (401, {"error": "Unauthorized"})
        keyless = r.ask({}, "/tokenize")
        await r.until_count("held", 1)
        assert_unavailable(await r.ask({}, "/tokenize"))
        leaves = r.ask(ASK, "/v1/embeddings", headers=key)
        held = [r.ask(ASK, headers=key), r.ask({}, "/v1/load_lora_adapter", headers=key)]
        await r.until_count("held", 4)
        leaves.cancel()
        await asyncio.gather(leaves, return_exceptions=True)
        for _ in range(2):  # two round trips, so the shield has seen it go
            await r.until_health(503)
        await r.up()
        assert text_of(await held[0]) == TEXT
        assert ((await held[1]).status, (await keyless).status) == (200, 200)
        assert (await r.ask(ASK)).status == (await r.ask(path="/v1/models", method="GET")).status == 401
        assert sorted(r.paths) == ["/tokenize", "/v1/completions", "/v1/load_lora_adapter"]


@in_loop
async def test_ten_times_the_hold_limit_is_refused_at_once_in_bounded_memory():
    limit = ShieldLimits().hold_count
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    body = json.dumps({"prompt": "x" * 10000}).encode()
    request = b"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)

    async def be_refused():
        reader, writer = await r.connect()
        for _ in range(9 * limit // 100):
            writer.write(request)
            assert (await reader.readuntil(b"}}")).startswith(b"HTTP/1.1 503")
        writer.close()

    async with rig(None) as r:
        before = peak_memory(r.shield.pid)
        held = [await r.connect(request) for _ in range(limit)]
        await r.until_count("held", limit)
        await asyncio.gather(*(be_refused() for _ in range(100)))
        assert peak_memory(r.shield.pid) - before < 80 * MIB
        await r.up()
        for reader, writer in held:
            assert (await reader.readline()).startswith(b"HTTP/1.1 200")
            writer.close()
        assert len(r.paths) == r.shield.counts["held"] == limit


@in_loop
async def test_the_limits_of_bytes_refuse_without_reading_and_give_their_room_back():
    async def endless():
        while True:
            yield bytes(MIB)

    async with rig(None, limits=ShieldLimits(body_bytes=MIB, kept_bytes=2 * MIB)) as r:
        reader, writer = await r.connect(
            b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n"
        )
        assert (await reader.readline()).startswith(b"HTTP/1.1 503")
        writer.close()
        assert_unavailable(await r.ask(data=endless()))
        large = {"input": "x" * 900_000}
        for count in (2, 4):
            held = [r.ask(large, "/v1/embeddings") for _ in range(2)]
            await r.until_count("held", count)
            assert_unavailable(await r.ask(large, "/v1/embeddings"))
            await r.up()
            assert [(await each).status for each in held] == [200, 200]
            await r.die()


@in_loop
async def test_a_wait_ends_at_the_time_limit():
    async with rig(None, limits=ShieldLimits(hold_seconds=0.2)) as r:
        assert_unavailable(await r.ask(ASK))


@in_loop
async def test_a_stop_refuses_those_who_wait():
    async with rig(None) as r:
        held = r.ask(ASK)
        await r.until_count("held", 1)
        r.shield.stopping()
        assert_unavailable(await held)


async def die_in_form(request, form):
    body = await request.json()
    if body.get("stream"):
        events = list(itertools.islice(toy_model.events(body), int(request.headers["X-Events"])))
        last = {"old": OLD, "abort": ABORT}.get(form, NEW)
        response = await send_events(request, events + ([] if form == "drop" else [toy_model.event(last), DONE]))
    else:
        status, fields = {"new": (500, NEW), "200": (200, NEW), "abort": (200, ABORT)}.get(form, (500, None))
        response = web.json_response(fields, status=status) if fields else web.Response(status=status)
    if form == "drop":
        request.transport.close()
    return response


@pytest.mark.parametrize("form", ["old", "new", "200", "abort", "drop"])
@in_loop
async def test_each_form_of_death_is_survived(form):
    async def die_together(request):
        await until(lambda: len(r.paths) == 3, "all three")
        r.health = 503
        return await die_in_form(request, form)

    async with rig(die_together) as r:
        whole, unseen = r.ask(ASK), r.ask(STREAM, headers={"X-Events": "0"})
        seen = await r.session.post(r.url + "/v1/completions", json=STREAM, headers={"X-Events": "9"})
        beginning = await seen.content.readuntil(b": keep-alive\n\n")  # the supervisor has said nothing yet
        await r.die()
        await r.up()
        assert text_of(await whole) == TEXT
        for data in ((await unseen).data, beginning + await seen.read()):
            assert read(data) == read(b"".join(toy_model.events(STREAM)))
            assert len(read(data).ids) == 1
        await r.until_count("replayed", 2)
        await r.until_count("continued", 1)


@in_loop
async def test_an_old_vllm_whose_health_stays_200_is_not_believed():
    async def stay_dead(request):
        return web.Response(status=500)

    async with rig(stay_dead) as r:
        asked, probes = r.ask(ASK), r.probes
        await until(lambda: r.probes >= probes + 2, "the shield to ask again")
        await r.die()
        await r.up()
        assert text_of(await asked) == TEXT


@in_loop
async def test_the_errors_of_a_living_engine_reach_the_client_and_nothing_is_sent_twice():
    error = {"error": {"message": "KV load failed", "code": 500}}

    async def fail(request):
        if (await request.json()).get("stream"):
            return await send_events(request, [toy_model.event(error), DONE])
        return web.json_response(error, status=500)

    async with rig(fail) as r:
        whole, stream = await asyncio.gather(r.ask(ASK), r.ask(STREAM))
        assert (whole.status, json.loads(whole.data)) == (500, error)
        assert stream.data == toy_model.event(error) + DONE
        assert len(r.paths) == 2


@in_loop
async def test_one_closed_connection_is_retried_and_a_passing_bad_health_is_waited_out():
    async def close_once(request):
        r.handler = talk
        request.transport.close()
        return web.Response()

    async def scale(request):
        r.handler, r.health = talk, 503
        return web.Response(status=503)

    async with rig(close_once) as r:
        assert text_of(await r.ask(ASK)) == TEXT
        r.handler = scale
        asked = r.ask(ASK)

        async def is_shut():
            return (await r.ask(path="/health", method="GET")).headers.get("Retry-After")

        await until(is_shut, "the shield to doubt vLLM")
        r.health = 200
        assert text_of(await asked) == TEXT


@in_loop
async def test_what_cannot_be_carried_ends_in_a_clear_error():
    async def begin_and_hang(request):
        body = await request.json()
        if request.path == "/v1/messages":
            await send_events(request, [b'event: message_start\ndata: {"type":"message_start"}\n\n'])
        elif request.path == "/v1/embeddings":
            response = web.StreamResponse()
            await response.prepare(request)
            await response.write(bytes(MIB))
        elif body.get("stream"):
            await send_events(request, itertools.islice(toy_model.events(body), 5))
        await hang(request)

    async with rig(begin_and_hang) as r:
        lora = r.ask({}, "/v1/load_lora_adapter")
        seeded = await r.session.post(r.url + "/v1/completions", json={**STREAM, "seed": 1})
        messages = await r.session.post(r.url + "/v1/messages", json=STREAM)
        large = await r.session.post(r.url + "/v1/embeddings", json={})
        beginnings = [await answer.content.readuntil(b"\n\n") for answer in (seeded, messages)]
        await until(lambda: len(r.paths) == 4, "all four")
        await r.die()
        assert json.loads((await lora).data)["error"]["code"] == "request_interrupted"
        (error,) = read(beginnings[0] + await seeded.read()).errors
        assert (error["code"], "`seed`" in error["message"]) == ("stream_interrupted", True)
        assert (await messages.read()).startswith(b"event: error\n")
        with pytest.raises(aiohttp.ClientError):
            await large.read()
        await r.up()
        assert len(r.paths) == 4


@in_loop
async def test_a_continuation_that_vllm_refuses_ends_in_its_reason():
    async def refuse(request):
        return web.json_response({"error": {"message": "too long now"}}, status=400)

    async def drop(request):
        r.health = 503
        return await die_in_form(request, "drop")

    async with rig(drop) as r:
        answer = await r.session.post(r.url + "/v1/completions", json=STREAM, headers={"X-Events": "9"})
        beginning = await answer.content.readuntil(b": keep-alive\n\n")
        await r.die()
        await r.up(refuse)
        assert "too long now" in read(beginning + await answer.read()).errors[0]["message"]


@in_loop
async def test_a_slow_suspect_holds_the_others_only_for_the_length_of_the_trial():
    async def hang_for_slow(request):
        return await (hang if (await request.json())["prompt"] == "slow" else talk)(request)

    async with rig(hang_for_slow, limits=ShieldLimits(trial_seconds=0.3)) as r:
        slow = r.ask({"prompt": "slow"})
        await until(lambda: r.paths, "the slow request")
        assert await r.crash(1) is None
        await r.up(hang_for_slow)
        assert text_of(await r.ask(ASK)) == TEXT
        slow.cancel()


@in_loop
async def test_the_limits_of_holding_refuse_nobody_who_only_waits_for_suspects():
    finish = asyncio.Event()

    async def slowly(request):
        await finish.wait()
        return await talk(request)

    async with rig(hang, limits=ShieldLimits(hold_count=1, body_bytes=1000, trial_seconds=600)) as r:
        asked = [r.ask(ASK)]
        await until(lambda: r.paths, "the suspect")
        await r.crash(1)
        await r.up(slowly)
        asked += [r.ask({"input": "x" * size}, "/v1/embeddings") for size in (1, 2, 2000)]
        await r.until_count("held", 3)
        assert r.shield.isolating == 1
        finish.set()
        assert [(await each).status for each in asked] == [200] * 4
        await until(lambda: not r.shield.isolating, "the trial's end")


@in_loop
async def test_new_requests_do_not_overtake_a_suspect_that_waits_to_run_alone():
    finish, prompts = asyncio.Event(), []

    async def note(request):
        prompts.append((await request.json())["prompt"])
        if prompts[-1] == "long":
            await finish.wait()
        return await talk(request)

    async with rig(hang) as r:
        first = r.ask({"prompt": "suspect"})
        await until(lambda: r.paths, "the suspect")
        await r.crash(1)
        first.cancel()
        await asyncio.gather(first, return_exceptions=True)
        for _ in range(2):  # two round trips, so the shield has seen it go
            await r.until_health(503)
        await r.up(note)
        asked = [r.ask({"prompt": "long"})]
        await until(lambda: prompts, "the long request")
        asked.append(r.ask({"prompt": "suspect"}))
        await r.until_count("held", 1)
        asked.append(r.ask({"prompt": "new"}))
        await until(lambda: r.shield.counts["held"] == 2 or asked[-1].done(), "the new request to arrive")
        finish.set()
        assert [(await each).status for each in asked] == [200] * 3
        assert prompts == ["long", "suspect", "new"]


@pytest.mark.parametrize("dies", [False, True])
@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE"])
@in_loop
async def test_a_change_of_state_is_sent_once_whatever_its_method(method, dies):
    async def act_and_close(request):
        r.handler = talk
        (r.vanish if dies else request.transport.close)()
        return web.Response()

    async with rig(act_and_close) as r:
        # A bare connection, since an HTTP client may retry by itself.
        reader, writer = await r.connect(b"%s /adapters/x HTTP/1.1\r\nHost: x\r\n\r\n" % method.encode())
        status = asyncio.create_task(reader.readline())
        await until(lambda: status.done() or r.shield.counts["held"], "the shield's decision")
        await r.die()
        await r.up()
        assert ((await status).split()[1], r.paths) == (b"502", ["/adapters/x"])
        writer.close()


@in_loop
async def test_a_stream_with_only_its_status_sent_survives_a_second_death():
    async def queue(request):
        await send_events(request, [])
        await hang(request)

    async with rig(queue, limits=ShieldLimits(keep_alive_seconds=0.05)) as r:
        answer = await r.session.post(r.url + "/v1/completions", json=STREAM)
        await r.die()
        await r.up(hang)
        await until(lambda: len(r.paths) == 2, "the replay")
        await r.die()
        await r.up()
        assert read(await answer.read()) == read(b"".join(toy_model.events(STREAM)))


@pytest.mark.parametrize("route", ["/v1/load_lora_adapter", "/a/plugin"])
@in_loop
async def test_nobody_is_blamed_for_a_crash_beside_a_request_on_another_route(route):
    async with rig(hang) as r:
        innocent = r.ask(ASK)
        for number in (1, 2):
            other = r.ask({}, route)
            await until(lambda number=number: len(r.paths) == 2 * number, "both requests")
            assert await r.crash(number) is None
            assert (await other).status == 502
            await r.up(hang if number == 1 else talk)
        assert text_of(await innocent) == TEXT


@in_loop
async def test_a_killed_proxy_is_replaced_with_its_counts_and_quarantine_and_at_last_by_a_relay():
    poisoned = []

    async def hang_for_poison(request):
        if b"POISON" not in await request.read():
            return await talk(request)
        poisoned.append(request)
        return await hang(request)

    async with rig(hang_for_poison) as r:
        poison = r.ask({"prompt": "POISON"})
        for number in (1, 2, 3):
            await until(lambda number=number: len(poisoned) == number, "the poison")
            blame = await r.crash(number)
            await r.up(hang_for_poison)
        assert (blame.incident_ids, (await poison).status) == (("1", "2", "3"), 422)
        assert [line.startswith("the shield is isolating suspects") for line in r.said] == [True, True]
        r.said.clear()
        await r.until_count("quarantined", 1)

        async def ask_anew(body):
            async with aiohttp.ClientSession() as session, session.post(r.url + "/v1/completions", json=body) as answer:
                return answer.status

        for number in range(1, MAX_FAILURES + 1):
            await until(lambda: r.shield.pid, "a proxy")
            os.kill(r.shield.pid, signal.SIGKILL)
            await until(lambda number=number: len(r.said) == number, "its failure to be noticed")
            if number == 1:
                assert (await ask_anew(ASK), await ask_anew({"prompt": "POISON"})) == (200, 422)
                await r.until_count("quarantined", 2)
        assert "unshielded" in r.said[-1]
        assert await ask_anew(ASK) == 200
