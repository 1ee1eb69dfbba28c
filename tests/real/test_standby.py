"""The parked standby and the hot spare, on real vLLM."""

import psutil
import pytest

from tests.support import is_running, wait_for
from tests.support.next_start import Clients, status_of
from tests.support.real import RELEASES, START_TIMEOUT, engine_of, on_releases, workers_of

pytestmark = pytest.mark.real


def greedy_text(running):
    return running.complete(temperature=0, max_tokens=12).json()["choices"][0]["text"]


def fail_over(running, kind, victim_of):
    """Kills a process of the serving start, and checks that the prepared one serves in its place."""
    running.wait_until_serving(timeout=START_TIMEOUT)
    text = greedy_text(running)
    running.wait_for_line(f"{kind} ready", timeout=START_TIMEOUT)
    before, first = {process.pid for process in running.tree()}, psutil.Process(status_of(running)["vllm_pid"])
    old = [first, *first.children(recursive=True)]
    victim_of(running).kill()
    running.wait_until_serving(2, START_TIMEOUT)
    wait_for(lambda: status_of(running)["vllm_pid"] in before - {first.pid}, "the prepared start in the status")
    assert greedy_text(running) == text
    wait_for(lambda: not any(map(is_running, old)), "the old start to go")


def stop(running):
    tree = running.tree()
    assert running.stop() == 0
    assert not any(map(is_running, tree))


@on_releases(in_ci=RELEASES[:1])
def test_a_parked_start_takes_over_the_public_port(real, real_guard):
    running = real_guard.serve(*real.ARGS, model=real.gpt2, options=["--standby"])
    fail_over(running, "standby", engine_of)
    stop(running)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        pytest.param("standby", ["--standby", "--shield"], marks=pytest.mark.thorough),
        pytest.param("spare", ["--spare-gpus", "2,3"], marks=pytest.mark.thorough),
    ],
    ids=["standby", "spare"],
)
def test_no_stream_fails_when_a_worker_is_killed(real, real_guard, kind, options):
    running = real_guard.serve(*real.ARGS, "-tp", "2", model=real.gpt2, options=options)
    running.wait_until_serving(timeout=START_TIMEOUT)
    running.wait_for_line(f"{kind} ready", timeout=START_TIMEOUT)
    with Clients(running.url) as clients:
        clients.wait_for_more(START_TIMEOUT)
        fail_over(running, kind, lambda running: workers_of(running)[-1])
        clients.wait_for_more(START_TIMEOUT)
    assert clients.failures == []
    stop(running)
