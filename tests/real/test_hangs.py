"""Hangs, and what only looks like one, on real vLLM. Run with `-s` to see how long each verdict took."""

import contextlib
import re
import threading
import time

import httpx
import pytest

from tests.support.real import RELEASES, START_TIMEOUT, engine_of, load, on_releases, titled

pytestmark = pytest.mark.real

# Against a --hang-timeout of 5 s.
saturated_for = pytest.mark.parametrize("seconds", [25, pytest.param(120, marks=pytest.mark.thorough)])


def serve(guard, real, model, *args, options=()):
    running = guard.serve(*real.ARGS, *args, model=model, options=options, env=real.QUICK)
    running.wait_until_serving(timeout=START_TIMEOUT)
    return running


def freeze(running, title, number):
    (process,) = [engine_of(running)] if title == "EngineCore" else titled(running, title)
    process.suspend()
    began = time.monotonic()
    # Far below the 330 s that a stall gets when no process is seen to be stopped.
    running.wait_for_line("cause: hang", number, timeout=100)
    print(f"\nSIGSTOP of {title}: called a hang after {time.monotonic() - began:.1f} s")
    assert running.said(f"(pid {process.pid}) is stopped")


def comes_back(running, number):
    running.wait_until_serving(number, timeout=START_TIMEOUT)
    assert running.complete().status_code == 200


def metric(running, name):
    return sum(map(float, re.findall(rf"^vllm:{name}\{{.* (\S+)$", running.client.get("/metrics").text, re.M)))


def one_token_requests(running):
    text = running.client.get("/metrics").text
    return float(re.search(r'^vllm:request_params_max_tokens_bucket\{.*le="1.0".* (\S+)$', text, re.M)[1])


def stays_up(running, seconds):
    until = time.monotonic() + seconds
    running.wait_until(lambda: time.monotonic() > until or running.said("cause:"), "time to pass", seconds + 60)
    assert not running.said("cause:")


@on_releases()
def test_a_stopped_engine_idle_and_under_load(real_guard, real):
    running = serve(real_guard, real, real.gpt2)
    assert running.said("starting: ")
    freeze(running, "EngineCore", 1)
    comes_back(running, 2)
    with load(running.url) as flowing:
        running.wait_until(flowing.is_set, "tokens")
        freeze(running, "EngineCore", 2)
    comes_back(running, 3)


@pytest.mark.thorough
def test_a_stopped_worker(real_guard, real):
    running = serve(real_guard, real, real.gpt2, "-tp", "2")
    freeze(running, "Worker_TP1", 1)
    comes_back(running, 2)


@contextlib.contextmanager
def long_queue(running):
    with load(running.url, clients=24, max_tokens=400) as flowing:
        running.wait_until(flowing.is_set, "tokens")
        yield


@saturated_for
def test_saturated_idle_asleep_and_paused(real_guard, real, seconds):
    real_guard.env["VLLM_SERVER_DEV_MODE"] = "1"
    options = ("--hang-timeout", "5", "--canary", "0")
    running = serve(real_guard, real, real.gpt2, "--max-num-seqs", "2", options=options)
    stays_up(running, 12)
    assert one_token_requests(running) >= 1
    assert running.status()["hangs_unseen"] is None

    for rest, wake in (("/pause?mode=keep", "/resume"), ("/sleep?level=0", "/wake_up")):
        running.client.post(rest).raise_for_status()
        stays_up(running, 10)
        running.client.post(wake).raise_for_status()
        assert running.complete().status_code == 200

    with long_queue(running):
        running.wait_until(lambda: metric(running, "num_requests_waiting") >= 10, "a long queue")
        sent = running.stdout.count("GET /is_sleeping")  # goes before each of vguard's requests
        stays_up(running, seconds)
        assert metric(running, "num_requests_running")
        assert running.stdout.count("GET /is_sleeping") == sent


@saturated_for
def test_saturated_without_metrics(real_guard, real, seconds):
    running = serve(
        real_guard, real, real.gpt2, "--max-num-seqs", "2", "--disable-log-stats", options=("--hang-timeout", "5")
    )
    with long_queue(running):
        stays_up(running, seconds)
    assert running.said("a full queue looks like a hang")


@contextlib.contextmanager
def tokenizing(running, clients=100):
    """Keeps the API server's tokenizer busy with texts of a megabyte. Yields the answers' statuses."""
    done, statuses = threading.Event(), []
    model = running.client.get("/v1/models").json()["data"][0]["id"]

    def ask():
        while not done.is_set():
            with contextlib.suppress(httpx.HTTPError):
                body = {"model": model, "prompt": "Once upon a time " * 60_000}
                answer = httpx.post(f"{running.url}/tokenize", json=body, trust_env=False, timeout=600, verify=False)
                statuses.append(answer.status_code)
            done.wait(0.1)

    for _ in range(clients):
        threading.Thread(target=ask, daemon=True).start()
    try:
        yield statuses
    finally:
        done.set()


@on_releases(in_ci=RELEASES[-1:])
def test_a_busy_tokenizer_is_no_hang_and_hides_none(real_guard, real):
    running = serve(real_guard, real, real.smol, options=("--hang-timeout", "10"))
    with tokenizing(running) as statuses:
        running.wait_until(lambda: statuses, "an answer", 120)
        stays_up(running, 40)
        assert len(statuses) < 400, "each request waits for longer than the timeout"
        freeze(running, "EngineCore", 1)


@pytest.mark.thorough
def test_a_launch_without_a_tokenizer_is_probed(real_guard, real):
    running = serve(real_guard, real, real.gpt2, "--tokens-only", options=("--hang-timeout", "10"))
    running.wait_until(lambda: one_token_requests(running), "the request")
    assert running.status()["hangs_unseen"] is None


@pytest.mark.thorough
def test_an_embedding_model_is_asked_on_its_own_route(real_guard, real):
    running = serve(real_guard, real, real.smol, "--runner", "pooling", options=("--hang-timeout", "10"))
    running.wait_until(lambda: 'POST /v1/embeddings HTTP/1.1" 200' in running.stdout, "the request")
    assert running.status()["hangs_unseen"] is None


@pytest.mark.thorough
def test_one_data_parallel_engine_stops_while_the_other_works(real_guard, real):
    real_guard.env["VLLM_CPU_SIM_MULTI_NUMA"] = "0"  # set at all, it lets two engines share one NUMA node
    running = serve(real_guard, real, real.gpt2, "-dp", "2", "--api-server-count", "1")
    with load(running.url, clients=4) as flowing:
        running.wait_until(flowing.is_set, "tokens")
        freeze(running, "EngineCore_DP1", 1)
    assert running.said("engine 1 made no progress")
