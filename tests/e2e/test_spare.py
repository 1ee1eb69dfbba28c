"""--spare-gpus keeps a second vLLM fully started, and the shield switches to it."""

import os
import signal

import httpx
import pytest

from tests.nvml import GIB
from tests.standin.endings import ENGINE_BUG, GPU_OOM
from tests.support import free_port, wait_for
from tests.support.next_start import Clients, next_start, serving_start, status_of

SPARE = ["--spare-gpus", "1"]
TALKER = {"plugin": "talker"}


def gpus_of(start):
    return start["env"].get("CUDA_VISIBLE_DEVICES")


def test_the_spare_serves_before_the_diagnosis_and_the_freed_gpus_get_the_next(guard, standin):
    standin.script(TALKER, {**TALKER, "start_log": ["the second start"]}, TALKER)
    admin = f"127.0.0.1:{free_port()}"
    running = guard.serve(options=[*SPARE, "--admin", admin])
    running.wait_for_line("spare ready")
    first, second = standin.starts
    assert (gpus_of(first), gpus_of(second)) == (None, "1")
    assert "the second start" not in running.stdout
    wait_for(lambda: "vguard_next_start_ready 1" in httpx.get(f"http://{admin}/metrics", trust_env=False).text, "1")
    with Clients(running.url) as clients:
        for number, (dies, takes_over) in enumerate([(0, 1), (1, 2)], 2):
            clients.wait_for_more()
            os.kill(standin.starts[dies]["children"][0], signal.SIGKILL)
            running.wait_for_line("spare ready", number)
            wait_for(lambda start=standin.starts[takes_over]: serving_start(running, standin) == start, "the status")
        clients.wait_for_more()
    assert running.lines.index(running.said("from the spare")[0]) < running.lines.index(running.said("cause:")[0])
    assert [gpus_of(start) for start in standin.starts] == [None, "1", None, "1"]
    assert "the second start" in running.stdout
    status = running.status()
    assert (status["restarts_by_cause"], status["outage_seconds"]) == ({"silent_death": 2}, 0)
    assert running.stop() == 0
    assert standin.living() == []


@pytest.mark.lengthy
def test_after_a_lack_of_memory_the_remedy_comes_in_without_an_outage(guard, standin):
    standin.script(TALKER)
    running = guard.serve(options=SPARE)
    running.wait_for_line("spare ready")
    with Clients(running.url) as clients:
        standin.crash(GPU_OOM, standin.starts[0])
        running.wait_until_serving(3)
        running.wait_for_line("spare ready", 3)
        clients.wait_for_more()
    assert any(word.startswith("--gpu-memory-utilization") for word in serving_start(running, standin)["argv"])
    assert running.status()["outage_seconds"] == 0


@pytest.mark.lengthy
def test_a_request_that_kills_each_spare_is_still_quarantined(guard, standin):
    standin.script({**TALKER, "poison": ENGINE_BUG})
    running = guard.serve(options=SPARE)
    running.wait_for_line("spare ready")
    assert running.complete(prompt="POISON").status_code == 422
    assert running.complete().status_code == 200


@pytest.mark.lengthy
def test_the_next_spare_waits_until_its_gpu_is_healthy(guard, standin, nvml):
    nvml.add(count=2)
    running = guard.serve(options=SPARE, env=nvml.env)
    running.wait_for_line("spare ready")
    assert [gpu["index"] for gpu in running.status()["claimed_gpus"]] == [0, 1]
    nvml.set(0, used=79 * GIB, processes={2**30: 79 * GIB})
    os.kill(standin.starts[0]["children"][0], signal.SIGKILL)
    assert "GPU 0" in running.wait_for_line("the spare waits for")
    wait_for(lambda: next_start(running)["state"] == "waiting", "the status")
    assert ([gpu["index"] for gpu in status_of(running)["gpus"]], len(standin.starts)) == ([1], 2)
    nvml.set(0, used=0, processes={})
    running.wait_for_line("spare ready", 2)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ("1,2", "GPU 1, on which vLLM is to serve"),
        ("2,7", "GPU 7, which this host"),
        ("2", "1 GPU, but the launch needs"),
    ],
)
def test_wrong_ids_are_refused(guard, standin, nvml, ids, message):
    nvml.add(count=4)
    running = guard.serve("-tp", "2", options=["--spare-gpus", ids], env=nvml.env)
    assert running.wait() == 78
    assert message in running.said("[spare-gpus]")[0]
    assert standin.starts == []


@pytest.mark.lengthy
def test_a_doubtful_engine_loses_new_requests_long_before_it_is_killed(guard, standin):
    standin.script({"plugin": "stuck"}, {})
    running = guard.serve(options=[*SPARE, "--hang-timeout", "1h"])
    running.wait_for_line("spare ready")
    running.client.get("/stick")
    with Clients(running.url, 1) as clients:
        running.wait_for_line("may be stuck", timeout=120)
        assert running.complete().status_code == 200
        (standin.home / "unstuck").touch()
        running.wait_for_line("works after all")
        clients.wait_for_more()
    assert (len(standin.starts), running.status()["restarts"]) == (2, 0)


def test_a_spare_that_was_frozen_a_moment_ago_is_woken_as_it_takes_over(guard, standin):
    running = guard.serve(options=SPARE)
    running.wait_for_line("spare ready")
    first, second = standin.starts
    os.kill(second["children"][0], signal.SIGSTOP)
    os.kill(first["pid"], signal.SIGKILL)
    running.wait_until_serving(2)
    assert running.complete().status_code == 200
    assert len(running.said("vguard: serving")) == 2
