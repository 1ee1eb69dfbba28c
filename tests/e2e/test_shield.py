"""`vguard --shield serve`, end to end on the stand-in."""

import asyncio
import contextlib
import json
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import httpx
import openai
import psutil
import pytest
import trustme

from tests.standin import toy_model
from tests.standin.endings import ENGINE_BUG, GPU_OOM
from tests.support import free_port, is_running, wait_for
from vguard.shield.link import MAX_FAILURES

SHIELD = ("--shield",)
TALKER = {"plugin": "talker"}


def client_of(running, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{running.url}/v1", api_key=key, max_retries=0, timeout=120, http_client=http)


def proxy_of(running):
    def find():
        for process in psutil.Process(running.pid).children():
            with contextlib.suppress(psutil.Error):
                if "vguard.shield.proxy.process" in process.cmdline():
                    return process
        return None

    return wait_for(find, "the shield's process")


def wait_for_counts(running, **counts):
    wait_for(lambda: counts.items() <= running.status()["shield"].items(), f"the counts {counts}")


@pytest.mark.parametrize("version", ["0.35.0", "0.9.0"])
def test_clients_see_a_pause_and_not_an_error(guard, standin, version):
    standin.install(version)
    standin.script({**TALKER, "pause_after": 9}, {**TALKER, "hold": True})
    admin = free_port()
    running = guard.serve("--api-key", "sesame-1234", options=(*SHIELD, "--admin", f"127.0.0.1:{admin}"))
    running.wait_until_serving()
    assert str(running.port) in running.said("vguard: serving")[0]
    client = client_of(running, "sesame-1234")
    ask = {"model": "toy", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30, "temperature": 0}
    expected = toy_model.answer(ask)["choices"][0]["message"]["content"]
    with ThreadPoolExecutor() as pool:
        cut = pool.submit(client.chat.completions.create, **ask)
        stream = client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
        chunks = [next(stream) for _ in range(9)]
        wait_for(lambda: len(standin.requests) == 2, "both requests")
        os.kill(standin.starts[0]["children"][0], 9)
        standin.wait_for_start(2)
        assert running.client.get("/health").status_code == 503
        assert running.complete().status_code == 401
        new = pool.submit(client.chat.completions.create, **ask)
        wait_for(lambda: running.status()["shield"]["held"] >= 1, "the new request to be held")
        standin.release()
        chunks += stream
        assert [each.result().choices[0].message.content for each in (cut, new)] == [expected] * 2
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected
    assert (len({chunk.id for chunk in chunks}), chunks[-1].usage.completion_tokens) == (1, 30)
    wait_for_counts(running, replayed=1, continued=1, quarantined=0)
    metrics = httpx.get(f"http://127.0.0.1:{admin}/metrics", trust_env=False).text
    assert 'action="continued"} 1.0' in metrics
    assert "sesame-1234" not in " ".join(proxy_of(running).cmdline()) + "".join(running.lines)
    assert running.stop() == 0


def ask_together(running, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: running.complete(**body), bodies))


def test_one_request_that_takes_all_memory_is_blamed_only_after_remedies_which_are_then_undone(guard, standin):
    standin.script({**TALKER, "poison": GPU_OOM, "crowd": 50}, {**TALKER, "poison": GPU_OOM})
    running = guard.serve(options=SHIELD)
    running.wait_until_serving()
    poison, harmless = (
        "POISON of a secret kind",
        [{"prompt": f"number {number}", "max_tokens": 4} for number in range(49)],
    )
    *answers, refusal = ask_together(running, [*harmless, {"prompt": poison}])
    refusals = [refusal, *(running.complete(prompt=poison, user=str(n)) for n in range(10))]
    assert {(each.status_code, each.json()["error"]["code"]) for each in refusals} == {(422, "request_quarantined")}
    assert [each.json()["choices"] for each in answers] == [toy_model.answer(body)["choices"] for body in harmless]

    running.wait_until_serving(5)
    assert running.complete().status_code == 200
    first, *degraded, restored = (start["argv"] for start in standin.starts)
    assert first == restored and first not in degraded
    wait_for_counts(running, quarantined=11)
    assert running.status()["degraded"] == {}
    assert running.stop() == 0
    incidents = guard.run("incidents", "--json").stdout
    assert ["quarantined for" in json.dumps(each) for each in json.loads(incidents)["incidents"]] == [True] * 4
    written = [path.read_text() for path in guard.state_dir.rglob("*") if path.is_file()]
    assert not any("secret kind" in text for text in [*written, running.stderr])


def test_running_out_of_memory_twice_among_harmless_requests_blames_nobody(guard, standin):
    standin.script(*[{**TALKER, "poison": GPU_OOM, "poison_text": "prompt"}] * 2, TALKER)
    running = guard.serve(options=SHIELD)
    running.wait_until_serving()
    answers = ask_together(running, [{"prompt": f"number {number}", "stream": True} for number in range(50)])
    assert {(each.status_code, "error" in each.text) for each in answers} == {(200, False)}
    assert len({tuple(start["argv"]) for start in standin.starts}) == len(standin.starts) == 3


def test_a_field_that_crashes_the_engine_is_named_refused_and_freed_by_a_reset(guard, standin):
    step = {**TALKER, "poison": ENGINE_BUG, "poison_text": "min_tokens"}
    standin.script({**step, "crowd": 22}, step, step, TALKER)
    running = guard.serve(options=(*SHIELD, "--max-restarts", "1"))
    running.wait_until_serving()
    bodies = [{"prompt": f"number {n}", **({"min_tokens": 987650 + n} if n % 2 else {})} for n in range(22)]
    assert [each.status_code for each in ask_together(running, bodies)] == [200, 422] * 11
    running.wait_until_serving(4)
    assert running.said("the shield is isolating suspects")
    assert "`min_tokens`" in running.complete(min_tokens=3).json()["error"]["message"]
    (entry,) = wait_for(lambda: running.status()["quarantine"], "the quarantine in the status")
    assert (entry["routes"], entry["fields"], entry["sha256"]) == (["/v1/completions"], ["min_tokens"], None)
    assert "requests to /v1/completions with min_tokens" in guard.run("status").stdout
    incident = guard.run("incidents", "last").stdout
    assert "/v1/completions with `min_tokens`" in incident
    assert not any(str(body.get("min_tokens")) in incident + running.stderr for body in bodies[1::2])

    assert guard.run("reset").returncode == 0
    wait_for(lambda: running.complete(min_tokens=3).status_code == 200, "the field to be allowed")
    wait_for(lambda: not running.status()["quarantine"], "an empty quarantine")
    assert len(standin.starts) == 4


def test_a_requested_restart_is_a_pause_too_and_giving_up_refuses_those_who_wait(guard, standin):
    standin.script({**TALKER, "pause_after": 1}, TALKER, {"hold": True, "fail": {"ends": "exit 1"}})
    running = guard.serve(options=(*SHIELD, "--max-restarts", "1"))
    running.wait_until_serving()
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(running.complete)
        wait_for(lambda: standin.requests, "the request")
        guard.run("restart")
        assert asked.result().status_code == 200

        held = running.status()["shield"]["held"]
        standin.crash(GPU_OOM)
        standin.wait_for_start(3)
        asked = pool.submit(running.complete)
        wait_for(lambda: running.status()["shield"]["held"] > held, "the request to be held")
        standin.release()
        assert asked.result().status_code == 503
    assert running.wait() == 75


def test_nothing_stays_behind_when_vguard_is_killed(guard, standin):
    running = guard.serve(options=SHIELD)
    running.wait_until_serving()
    assert running.complete().status_code == 200
    proxy, private = proxy_of(running), Path(standin.starts[0]["argv"][-1].removeprefix("--uds="))
    assert private.parent.stat().st_mode & 0o777 == 0o700
    running.process.kill()
    wait_for(lambda: not is_running(proxy) and not standin.living(), "every process to end")
    assert not private.parent.exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", running.port))


def test_a_killed_shield_comes_back_on_the_users_socket_file_and_vllm_is_left_alone(guard, standin, tmp_path):
    running = guard.serve("--uds", "api.sock", options=SHIELD)
    running.wait_until_serving()
    proxy_of(running).kill()
    running.wait_for_line("the shield failed")
    folder = os.open(tmp_path, os.O_PATH)  # the folder's own path may be too long for a socket
    with httpx.Client(transport=httpx.HTTPTransport(uds=f"/proc/self/fd/{folder}/api.sock"), timeout=60) as client:
        assert client.post("http://localhost/v1/completions", json={"prompt": "a"}).status_code == 200
    os.close(folder)
    assert len(standin.starts) == 1
    assert running.stop() == 0
    assert not (tmp_path / "api.sock").exists()


def test_where_it_cannot_shield_vllm_is_served_as_it_is(guard, standin):
    running = guard.serve(options=(*SHIELD, "--mode", "observe"))
    running.wait_until_serving()
    assert len(running.said("shield")) == len(running.said("running without the shield: observe mode")) == 1
    assert standin.starts[0]["argv"] == ["some/model", "--host", "127.0.0.1", "--port", str(running.port)]
    assert running.status()["shield"] is None


def test_a_shield_that_cannot_start_hands_the_port_to_vllm(guard, standin, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/aiohttp.py").write_text("raise ImportError('built for another Python')")
    running = guard.serve(options=SHIELD, env={"PYTHONPATH": tmp_path / "broken"})
    running.wait_until_serving()
    assert running.said("running without the shield: ImportError: built for another Python")
    assert running.complete().status_code == 200


def open_files(soft, hard):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))}


def streams_served(running, count):
    """Of this many, whose clients all connect at once."""

    async def stream(session, number):
        body = {"prompt": f"number {number}", "max_tokens": 4, "stream": True}
        async with session.post(f"{running.url}/v1/completions", json=body) as answer:
            return (await answer.read()).count(b"text_completion") == 4

    async def together():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return sum(await asyncio.gather(*(stream(session, number) for number in range(count))))

    return asyncio.run(together())


def test_the_relay_is_not_bound_by_the_soft_limit_and_vllm_keeps_it(guard, standin):
    standin.script({**TALKER, "meet": 50})
    running = guard.serve(options=SHIELD, **open_files(96, 512))
    running.wait_until_serving()
    for number in range(1, MAX_FAILURES + 1):
        proxy_of(running).kill()
        running.wait_for_line("(its process ended)", number)
    assert streams_served(running, 300) == 300
    assert running.stderr.splitlines() == running.lines
    guard.run("restart")
    standin.wait_for_start(2)
    assert [start["open_files"] for start in standin.starts] == [96, 96]


def test_a_shield_that_keeps_failing_is_no_outage_even_with_tls(guard, standin, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    running = guard.serve("--ssl-certfile", "both.pem", options=SHIELD)
    running.wait_until_serving()

    def complete():
        url = f"https://127.0.0.1:{running.port}/v1/completions"
        return httpx.post(url, json={"prompt": "a"}, verify=False, trust_env=False, timeout=60).status_code

    assert complete() == 200
    for number in range(1, MAX_FAILURES + 1):
        proxy_of(running).kill()
        running.wait_for_line("(its process ended)", number)
    assert (complete(), len(standin.starts)) == (200, 1)
    guard.run("restart")
    running.wait_until_serving(2)
    assert running.said("running without the shield: it kept failing")
    assert complete() == 200


@pytest.mark.parametrize(("options", "why"), [((), "resume hook does not fit"), (("--no-hooks",), "hooks are off")])
def test_the_status_says_that_only_plain_text_is_resumed_and_why(guard, options, why):
    running = guard.serve(options=(*SHIELD, *options))
    running.wait_until_serving()
    status = wait_for(lambda: (status := running.status())["resumes"] and status, "the status")
    assert status["resumes"] == "plain_text"
    assert why in status["resumes_reason"]
    assert f"resumes only streams of plain text: {status['resumes_reason']}" in guard.run("status").stdout
    assert len(running.said("resumes only streams of plain text")) == (not options)
