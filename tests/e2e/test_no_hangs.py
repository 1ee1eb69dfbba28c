"""Healthy servers that look stuck, all under `--hang-timeout 5`.

Time has to pass for each, so they run side by side. It is counted in vguard's reads of /metrics, which are at least
a second apart on its own clock: a verdict would be due after 8 of them.
"""

import contextlib
import os
import signal
import subprocess
import threading
import time

import pytest

from tests.standin.install import StandIn
from tests.support import wait_for
from tests.support.guard import Guard
from tests.support.real import load

SECONDS = 10
DOWNLOADING = "model.safetensors:   2%|          | 80.0M/4.00G [00:02<01:38, 40.0MB/s]"

LEAPING_CLOCK = """
import sys, time
if sys.orig_argv[1].endswith("vguard"):
    real = time.time
    time.time = lambda: real() + (0, 86400, -86400)[int(time.monotonic()) % 3]
    time.time_ns = lambda: int(time.time() * 1e9)
    print("the wall clock leaps", file=sys.stderr)
"""


class Case:
    def __init__(self, folder, stack, *args, step=None, options=(), **start):
        self.standin = StandIn(folder / "vllm")
        self.standin.script({"plugin": "hangs", **(step or {})})
        guard = Guard(folder, self.standin.executable)
        stack.callback(self.standin.clean_up)
        stack.callback(guard.clean_up)
        self.running = guard.serve(*args, options=("--hang-timeout", "5", *options), **start)

    @property
    def scrapes(self):
        return self.running.stdout.count("GET /metrics")

    @property
    def probes(self):
        return [request for request in self.standin.requests if request["body"]["max_tokens"] == 1]

    def is_left_alone(self, since=0):
        self.running.wait_until(lambda: self.scrapes >= since + SECONDS or self.running.said("cause:"), "time", 120)
        return not self.running.said("cause:") and len(self.standin.starts) == 1


def stop_all(servers):
    for running in servers:
        running.process.terminate()
    for running in servers:
        running.wait()


@pytest.fixture
def cases(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def case(*args, **more):
            return Case(tmp_path_factory.mktemp("case"), stack, *args, **more)

        site = tmp_path_factory.mktemp("site")
        (site / "sitecustomize.py").write_text(LEAPING_CLOCK)
        found = {
            "idle": case(),
            "metric": case(step={"sleeps": "metric"}),
            "route": case(step={"sleeps": "route"}),
            "health_generate": case("--enable-sleep-mode", step={"sleeps": "health_generate"}),
            400: case(step={"rejects": 400}),
            401: case(step={"rejects": 401}),
            "clock": case(env={"PYTHONPATH": site}),
            "stopped": case(),
            "unread": case(step={"chatter": 3_000_000}, stdout=subprocess.PIPE),
            "download": case(step={"start": "downloads", "start_log": [DOWNLOADING]}, options=("--start-timeout", "5")),
            "tokenizing": case(step={"tokenizer": "everywhere"}),
            "profile": case(env={"VLLM_TORCH_PROFILER_DIR": site}),
            "busy": case(),
        }
        stack.callback(stop_all, [case.running for case in found.values()])
        profile = found["profile"]
        profile.running.wait_until_serving()
        profile.call = threading.Thread(target=profile.running.client.post, args=("/stop_profile",), daemon=True)
        profile.call.start()
        wait_for(lambda: "Stopping profiler" in profile.running.stdout, "the profile")
        profile.began = profile.scrapes
        found["busy"].running.wait_until_serving()
        wait_for(stack.enter_context(load(found["busy"].running.url, max_tokens=10**6)).is_set, "tokens")
        found["busy"].began, found["busy"].probes_before = found["busy"].scrapes, len(found["busy"].probes)
        yield found


def check_vguard_is_stopped_while_its_request_waits(cases):
    case = cases["stopped"]
    case.running.wait_until_serving()
    # As when a container is paused: everything stops, and vguard is the first to run again.
    engine, asked = case.standin.starts[0]["children"][0], len(case.probes)
    os.kill(engine, signal.SIGSTOP)
    case.running.wait_until(lambda: len(case.probes) > asked, "the request")
    case.running.process.send_signal(signal.SIGSTOP)
    until = time.monotonic() + 6
    wait_for(lambda: time.monotonic() > until, "more than the timeout to pass")
    since = case.scrapes
    case.running.process.send_signal(signal.SIGCONT)
    wait_for(lambda: case.scrapes > since, "vguard to look again")
    os.kill(engine, signal.SIGCONT)
    served = len(case.probes)
    case.running.wait_until(lambda: len(case.probes) > served or case.running.said("cause:"), "the next request")
    assert case.is_left_alone()


def check_idle(cases):
    assert cases["idle"].is_left_alone()
    assert cases["idle"].probes


def check_asleep(cases):
    for shown_by in ("metric", "route", "health_generate"):
        assert cases[shown_by].is_left_alone(), shown_by


def check_the_request_is_rejected(cases):
    for status in (400, 401):
        assert cases[status].is_left_alone()
        (line,) = cases[status].running.said("hangs cannot be seen")
        assert str(status) in line
        assert (
            len(cases[status].running.said(f"wrong output cannot be seen: vLLM answers the canary with {status}")) == 1
        )
        assert str(status) in cases[status].running.status()["hangs_unseen"]


def check_the_request_waits_for_the_tokenizer(cases):
    case = cases["tokenizing"]
    case.running.wait_for_line("hangs cannot be seen: the API server is too busy")
    assert case.is_left_alone(case.scrapes - SECONDS // 2)
    case.standin.release()
    case.running.wait_until(lambda: case.running.status()["hangs_unseen"] is None, "the probe's answer")


def check_a_profile_is_written(cases):
    case = cases["profile"]
    assert case.is_left_alone(case.began)
    case.standin.release()
    case.call.join()
    assert case.running.complete().status_code == 200


def check_the_wall_clock_leaps(cases):
    assert cases["clock"].is_left_alone()
    assert "the wall clock leaps" in cases["clock"].running.stderr


def check_no_request_while_tokens_flow(cases):
    case = cases["busy"]
    assert case.is_left_alone(case.began)
    assert len(case.probes) <= case.probes_before + 1, "one may have been on its way when the clients came"


def check_stdout_is_not_read(cases):
    case, timer = cases["unread"], cases["idle"]
    assert timer.is_left_alone()
    assert case.standin.records("canaries.jsonl"), "the engine is at a request, and waits for its log to be read"
    threading.Thread(target=lambda: all(iter(case.running.process.stdout.read1, b"")), daemon=True).start()
    assert case.running.complete(max_tokens=2).status_code == 200
    assert not case.running.said("cause:")
    assert len(case.standin.starts) == 1


def check_a_long_download_shows_its_stage_and_is_no_hang(cases):
    case = cases["download"]
    assert cases["idle"].is_left_alone()
    assert case.running.wait_for_line("starting: downloading")
    status = case.running.status()
    assert (status["state"], status["stage"]) == ("starting", "downloading")
    case.standin.release()
    case.running.wait_until_serving()
    assert len(case.standin.starts) == 1


@pytest.mark.timeout(400)
def test_none_is_restarted(cases):
    """One test, so that no second test process starts all the servers again."""
    check_vguard_is_stopped_while_its_request_waits(cases)
    check_idle(cases)
    check_asleep(cases)
    check_the_request_is_rejected(cases)
    check_the_request_waits_for_the_tokenizer(cases)
    check_a_profile_is_written(cases)
    check_the_wall_clock_leaps(cases)
    check_no_request_while_tokens_flow(cases)
    check_stdout_is_not_read(cases)
    check_a_long_download_shows_its_stage_and_is_no_hang(cases)


def test_a_helper_that_ends_during_a_long_step_is_no_death(guard, standin):
    standin.script({"plugin": "hangs", "helper": True})
    running = guard.serve(options=("--log-level", "debug"))
    running.wait_for_line("engines and workers:")
    running.client.post("/freeze").raise_for_status()
    standin.release()
    assert "it was a helper" in running.wait_for_line("has ended")


def test_a_stopped_helper_does_not_turn_a_long_wait_into_a_hang(guard, standin):
    standin.script({"plugin": "hangs", "helper": "apart"})
    running = guard.serve("--disable-log-stats", options=("--hang-timeout", "2"))
    running.wait_until_serving()
    os.kill(int((standin.home / "helper.pid").read_text()), signal.SIGSTOP)
    running.client.post("/freeze").raise_for_status()
    running.wait_until(lambda: running.said("vLLM is left alone") or running.said("cause:"), "a verdict")
    assert not running.said("cause:")
