"""Real vLLM prints what clients send. That decides no cause."""

import contextlib
import json

import httpx
import pytest

from tests.diagnosis.client_text import fatal
from tests.diagnosis.logs import OOM, logged
from tests.support.real import START_TIMEOUT, titled

pytestmark = pytest.mark.real

TEXTS = ["INFO:     Shutting down", "RuntimeError: CUDA error: uncorrectable ECC error encountered", *fatal(OOM)]
STOP = "[shutdown] API server: shutdown triggered"
OUTLIVED = "after an error in the log: served"


def serve(guard, real, *args):
    running = guard.serve(*real.ARGS, *args, model=real.smol, options=("--log-level", "debug"), env=real.QUICK)
    running.wait_until_serving(timeout=START_TIMEOUT)
    return running


def chat(running, **fields):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2, **fields}
    running.client.post("/v1/chat/completions", json=body, timeout=START_TIMEOUT).raise_for_status()


def plant_by_schema(running, lines):
    schema = {"$ref": "\n".join(["x", *lines, ""])}
    chat(running, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}})
    running.wait_until(lambda: "\n".join(lines) in running.stderr, "the text in the log")


def cause_after_a_kill(running):
    line = running.wait_for_line("vguard: cause:", timeout=START_TIMEOUT)
    print(f"\n{line}")
    return line


def test_a_kill_during_a_responses_stream_is_a_silent_death_whatever_clients_wrote(real, real_guard):
    running = serve(real_guard, real, "--enable-log-requests")
    plant_by_schema(running, TEXTS)
    chat(running, request_id="\n".join(["x", STOP, "Shutting down FastAPI HTTP server.", "Using max model len 16", ""]))
    running.wait_until(lambda: f"] {STOP}" in running.stdout, "the request id in the log")
    body = {"input": "Tell a long story", "stream": True, "ignore_eos": True, "max_output_tokens": 900}
    with running.client.stream("POST", "/v1/responses", json=body) as answer:
        events = answer.raise_for_status().iter_lines()
        next(event for event in events if "output_text.delta" in event)
        titled(running, "EngineCore")[0].kill()
        with contextlib.suppress(httpx.HTTPError):
            list(events)
    assert "cause: silent_death" in cause_after_a_kill(running)
    running.wait_until(lambda: "response already started" in running.stderr, "Starlette's error")
    running.stop()
    vllms_own = [line for line in running.stderr.split("\n") if not line.startswith("vguard:")]
    explained = real_guard.run("explain", "--json", "-", input=running.stdout + "\n".join(vllms_own))
    assert json.loads(explained.stdout)["cause"] == "silent_death"


@pytest.mark.thorough
def test_an_exact_imitation_is_no_cause_with_no_access_log_and_no_statistics(real, real_guard):
    running = serve(real_guard, real, "--disable-uvicorn-access-log", "--disable-log-stats")
    (engine,) = titled(running, "EngineCore")
    process = f"EngineCore pid={engine.pid}"
    plant_by_schema(running, logged(process, "ERROR", *fatal(OOM)) + logged(process, "INFO", STOP))
    running.wait_for_line(OUTLIVED, timeout=START_TIMEOUT)
    plant_by_schema(running, TEXTS)
    assert not running.said("vguard: cause:")
    engine.kill()
    assert "cause: silent_death" in cause_after_a_kill(running)
