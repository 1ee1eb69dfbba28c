"""Changes to a running real vLLM, under streaming clients."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.next_start import Clients, status_of
from tests.support.real import RELEASES, START_TIMEOUT, on_releases

pytestmark = pytest.mark.real

CLIENTS = 16


def order(running, *words):
    return running.guard.run(*words, timeout=3 * START_TIMEOUT)


def reload(running, real, model, *words):
    address = ("--host", "127.0.0.1", "--port", running.port)
    return order(running, "reload", model, *address, *real.ARGS, "--served-model-name", "chat", *words)


def served(running):
    return running.client.get("/v1/models").json()["data"][0]


def start(real, real_guard, *options):
    words = (*real.ARGS, "--served-model-name", "chat")
    running = real_guard.serve(*words, model=real.gpt2, options=["--drain-timeout", "5m", *options], env=real.QUICK)
    running.wait_until_serving(timeout=START_TIMEOUT)
    return running


def stop_during_a_stream(running):
    body = {"prompt": "Once", "max_tokens": 40, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor() as pool, running.client.stream("POST", "/v1/completions", json=body) as answer:
        lines = answer.iter_lines()
        assert next(lines).startswith("data:")
        running.process.terminate()
        stopped = pool.submit(order, running, "stop")
        events = [line for line in lines if line]
    assert ('"finish_reason":"length"' in events[-2], events[-1]) == (True, "data: [DONE]")
    assert (stopped.result().returncode, running.wait()) == (0, 0)


def clients_of(running):
    # The pause leaves a start on two cores some CPU time.
    return Clients(running.url, CLIENTS, pause=2, max_tokens=8, ignore_eos=True)


@on_releases(RELEASES[0], RELEASES[-1], in_ci=RELEASES[-1:])
def test_no_request_fails_through_a_reload_to_another_model_a_refusal_and_a_stop(real, real_guard):
    running = start(real, real_guard, "--shield", "--stop-timeout", "5m")
    with clients_of(running) as clients:
        clients.wait_for_more(START_TIMEOUT)
        assert reload(running, real, real.smol, "--max-model-len", "many").returncode == 78
        done = reload(running, real, real.smol)
        assert (done.returncode, "new start ready" in done.stderr) == (0, True), done.stderr
        clients.wait_for_more(START_TIMEOUT)
    assert (clients.failures, served(running)["root"]) == ([], str(real.smol))
    stop_during_a_stream(running)


@pytest.mark.thorough
def test_no_request_fails_through_a_new_flag_a_rollback_and_a_restart(real, real_guard, tmp_path):
    broken = shutil.copytree(real.gpt2, tmp_path / "broken", ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    (broken / "pytorch_model.bin").write_bytes(b"no weights" * 1000)
    running = start(real, real_guard, "--shield")
    with clients_of(running) as clients:
        clients.wait_for_more(START_TIMEOUT)
        assert reload(running, real, real.gpt2, "--max-model-len", "512").returncode == 0
        clients.wait_for_more(START_TIMEOUT)

        failed = reload(running, real, broken)
        assert failed.returncode == 75, failed.stderr
        assert "the last launch that served is back" in " ".join(failed.stderr.split())
        clients.wait_for_more(START_TIMEOUT)

        assert order(running, "restart", "--wait").returncode == 0
        clients.wait_for_more(START_TIMEOUT)
    assert (clients.failures, status_of(running)["shield"]["streams_lost"]) == ([], 0)
    assert (served(running)["root"], served(running)["max_model_len"]) == (str(real.gpt2), 512)


@pytest.mark.thorough
def test_without_the_shield_vllm_itself_drains(real, real_guard):
    stop_during_a_stream(start(real, real_guard, "--stop-timeout", "5m"))
