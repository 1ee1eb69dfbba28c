"""Processes that end while vLLM says nothing, and `/health` says 200."""

import os
import signal

import pytest

from tests.support.real import load

ENGINE, WORKER = 0, 1


@pytest.mark.parametrize(
    ("version", "lost", "words"),
    [("0.8.1", ENGINE, ()), ("0.8.1", WORKER, ("-tp", 2)), ("0.9.0", ENGINE, ("--disable-log-stats",))],
)
def test_a_lost_engine_or_worker_is_a_silent_death(guard, standin, version, lost, words):
    standin.install(version)
    running = guard.serve(*words, options=("--log-level", "debug"))
    running.wait_for_line("engines and workers:")
    os.kill(pid := standin.starts[0]["children"][lost], signal.SIGKILL)
    running.wait_for_line("cause: silent_death")
    assert running.said(f"(pid {pid}) has ended")
    running.wait_for_line("serving at", 2)
    assert running.complete().status_code == 200


def test_a_process_that_vllm_can_do_without_is_no_reason_to_act(guard, standin):
    standin.install("0.8.1")
    standin.script({"plugin": "pool"})
    running = guard.serve(options=("--log-level", "debug"))
    running.wait_for_line("engines and workers:")
    with load(running.url):
        os.kill(int((standin.home / "helper").read_text()), signal.SIGKILL)
        running.wait_for_line("has ended: ")
    assert len(standin.starts) == 1


def test_an_engine_that_is_lost_while_loading_ends_the_start(guard, standin):
    standin.install("0.8.1")
    standin.script({"hold": True})
    running = guard.serve(options=("--log-level", "debug"))
    engine = standin.wait_for_start(1)["children"][ENGINE]
    running.wait_for_line(f"(pid {engine})")
    os.kill(engine, signal.SIGKILL)
    running.wait_for_line("cause: silent_death at start")
