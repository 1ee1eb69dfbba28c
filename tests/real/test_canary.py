"""Wrong answers, and right ones under strain, on real vLLM. Run with `-s` to see the figures."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT
from tests.support.real import RELEASES, START_TIMEOUT, load, on_releases, titled

pytestmark = pytest.mark.real


def serve(guard, real, *args, model=None, options=(), env=None):
    running = guard.serve(*real.ARGS, *args, model=model or real.gpt2, options=options, env=real.QUICK | (env or {}))
    running.wait_until_serving(timeout=START_TIMEOUT)
    return running


def greedy_text(running):
    return running.complete(prompt="Monday, Tuesday,", temperature=0).raise_for_status().json()["choices"][0]["text"]


@pytest.fixture
def nan_plugin(tmp_path):
    """The variables that load it. It strikes once the file NAN_LOGITS_WHEN is there."""
    return {"PYTHONPATH": ROOT / "tests/cpu_vllm/nan-plugin", "NAN_LOGITS_WHEN": tmp_path / "nan"}


@on_releases(in_ci=RELEASES[-1:])
def test_nan_logits_under_traffic(real_guard, real, nan_plugin):
    # The clients are greedy: sampling from NaN ends the engine of vLLM's CPU platform, which would be noticed anyway.
    greedy = ("--override-generation-config", '{"temperature": 0}')
    running = serve(real_guard, real, *greedy, options=("--log-level", "debug"), env=nan_plugin)
    running.wait_for_line("canary: served")
    right = greedy_text(running)
    with load(running.url) as flowing:
        running.wait_until(flowing.is_set, "tokens")
        nan_plugin["NAN_LOGITS_WHEN"].touch()
        began = time.monotonic()
        assert greedy_text(running) == "!!!!"
        running.wait_for_line("cause: corrupt_output", timeout=60)
        print(f"\nNaN logits: corrupt_output after {time.monotonic() - began:.1f} s")
    running.wait_until_serving(2, timeout=START_TIMEOUT)
    assert greedy_text(running) == right


@pytest.mark.thorough
def test_vllms_own_count_of_nan_logits_brings_the_canary_forward(real_guard, real, nan_plugin):
    env = {**nan_plugin, "VLLM_COMPUTE_NANS_IN_LOGITS": 1}
    running = serve(real_guard, real, options=("--canary", "1h", "--log-level", "debug"), env=env)
    running.wait_for_line("canary: served")
    nan_plugin["NAN_LOGITS_WHEN"].touch()
    greedy_text(running)
    running.wait_for_line("cause: corrupt_output")


@pytest.mark.thorough
def test_an_embedding_models_canary_is_judged(real_guard, real):
    options = ("--canary", "1", "--log-level", "debug")
    running = serve(real_guard, real, "--runner", "pooling", model=real.smol, options=options)
    running.wait_for_line("canary: served", 5)
    assert running.status()["warnings"] == []


@pytest.mark.thorough
def test_a_sleeping_engine_gets_no_canary(real_guard, real):
    options = ("--canary", "1", "--log-level", "debug")
    running = serve(real_guard, real, options=options, env={"VLLM_SERVER_DEV_MODE": 1})
    running.wait_for_line("canary: served")
    running.client.post("/sleep?level=0").raise_for_status()
    running.wait_for_line("canary: asleep")
    sent = running.stdout.count("POST /v1/completions")
    running.wait_for_line("canary: asleep", 8)
    assert running.client.get("/is_sleeping").json()["is_sleeping"]
    assert running.stdout.count("POST /v1/completions") == sent
    running.client.post("/wake_up").raise_for_status()
    running.wait_for_line("canary: served", len(running.said("canary: served")) + 2)
    assert running.status()["warnings"] == []


@pytest.mark.thorough
def test_the_watchdogs_dumps_reach_the_incident(real_guard, real, tmp_path):
    config = json.dumps({"dump_dir": str(tmp_path / "stacks"), "timeout": 2, "check_interval": 1})
    running = serve(real_guard, real, "-tp", "2", "--watchdog-config", config, options=("--hang-timeout", "10"))
    titled(running, "Worker_TP1")[0].suspend()
    running.wait_for_line("cause: hang")
    running.wait_until(lambda: running.status()["last_incident"], "the incident")
    incident = real_guard.run("incidents", "--json").stdout
    assert "stack of engine_0" in incident
    assert "in run_busy_loop" in incident


@pytest.mark.thorough
def test_ten_minutes_of_saturating_load_with_a_canary_every_second(real_guard, real):
    options = ("--canary", "1", "--log-level", "debug")
    running = serve(real_guard, real, "--max-num-seqs", "8", "--max-num-batched-tokens", "256", options=options)
    mix = [
        (6, {"max_tokens": 40, "ignore_eos": True}),
        (3, {"max_tokens": 1, "prompt": "The quick brown fox jumps. " * 100}),
        (3, {"max_tokens": 12, "temperature": 1.5, "logprobs": 2, "repetition_penalty": 1.2}),
        (2, {"max_tokens": 8, "n": 2, "prompt": "! " * 200}),
    ]
    until, waiting = time.monotonic() + 600, []

    def keep_asking(body):
        answered = 0
        while time.monotonic() < until:
            running.client.post("/v1/completions", json={"prompt": "Once", **body}, timeout=300).raise_for_status()
            answered += 1
        return answered

    bodies = [body for clients, body in mix for _ in range(clients)]
    with ThreadPoolExecutor(len(bodies)) as clients:
        counts = clients.map(keep_asking, bodies)
        while time.monotonic() < until and not running.said("cause:"):
            time.sleep(10)  # the pace of the samples
            waiting.append((running.status()["load"] or {}).get("waiting", 0))
    served = len(running.said("canary: served"))
    queued = sum(map(bool, waiting))
    print(f"\n{sum(counts)} requests, {served} canaries; requests waited in {queued} of {len(waiting)} samples")
    assert not running.said("cause:")
    assert not running.said("warning: corrupt") + running.said("warning: changed_output")
    assert queued > 0.8 * len(waiting)
    assert served >= 10
