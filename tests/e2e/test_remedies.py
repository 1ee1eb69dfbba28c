"""Remedies through `vguard serve`: the incidents that vguard was made for, each played by its version of vLLM."""

import contextlib
import json
import os
import signal

import httpx
import pytest

from tests.standin.endings import GPU_OOM, engine_error
from tests.support import ROOT, free_port

CASES = {case["id"]: case for case in map(json.loads, (ROOT / "tests/fixtures/incidents.jsonl").open())}
RAY_TIMEOUTS = ("RAY_CGRAPH_get_timeout", "RAY_CGRAPH_submit_timeout")


@pytest.fixture
def play(guard, standin, tmp_path):
    """Starts vguard on a case. vLLM fails as the case says at each start for which `when` holds."""

    def play(name, *options, when="True"):
        case = CASES[name]
        standin.install(case["vllm"])
        standin.add_package("ray", "2.46.0")
        model = tmp_path / "m"
        model.mkdir()
        (model / "config.json").write_text(json.dumps(case["config"]))
        (model / "model.safetensors").touch()
        ending = {"crash" if case["phase"] == "serving" else "fail": {"log": case["log"], "ends": case["ends"]}}
        standin.script({"when": when, "start_log": case["start_log"], **ending})
        env = {**case["env"], "RAY_ADDRESS": "local"}  # a private cluster, whatever else this machine runs
        return guard.serve(*case["argv"][1:], options=options, model=model, env=env)

    return play


def fatal_request(running):
    with contextlib.suppress(httpx.TransportError):
        assert running.complete().status_code == 500


def causes(guard):
    return [incident["cause"] for incident in json.loads(guard.run("incidents", "--json").stdout)["incidents"]]


def added(standin):
    """The words of the second start that follow those of the first."""
    first, second = (start["argv"] for start in standin.starts)
    assert second[: len(first)] == first
    return second[len(first) :]


SHORT_TIMEOUT = "int(env.get('RAY_CGRAPH_get_timeout', 10)) < 300"


def test_ray_timeout_is_prevented(play, standin):
    running = play("ray-timeout", when=SHORT_TIMEOUT)
    running.wait_until_serving()
    assert running.complete().status_code == 200
    [start] = standin.starts
    assert all(int(start["env"][name]) >= 300 for name in RAY_TIMEOUTS)


def test_ray_timeout_is_cured_if_its_rule_is_skipped(play, guard, standin):
    running = play("ray-timeout", "--skip-check", "ray-timeout", when=SHORT_TIMEOUT)
    running.wait_until_serving()
    fatal_request(running)
    running.wait_until_serving(2)
    assert (running.complete().status_code, running.stop()) == (200, 0)
    first, second = standin.starts
    assert all(name not in first["env"] and int(second["env"][name]) >= 300 for name in RAY_TIMEOUTS)
    assert (causes(guard), added(standin)) == (["ray_timeout"], [])


def test_a_vanished_engine_comes_back_degraded_and_accepts_the_same_requests(play, guard, standin):
    running = play("engine-vanished", when="not arg('--mm-processor-cache-gb')")
    running.wait_until_serving()
    fatal_request(running)
    running.wait_until_serving(2)
    assert (running.complete().status_code, running.stop()) == (200, 0)
    assert causes(guard) == ["silent_death"]
    assert added(standin) == ["--mm-processor-cache-gb=2"]  # with no GPU to be seen, the default sequences are unknown
    assert set(running.status()["degraded"]) == {"--mm-processor-cache-gb"}


def test_an_image_count_that_fails_is_proposed(play, guard, standin):
    running = play("image-count")
    assert (running.wait(), len(standin.starts), causes(guard)) == (78, 1, ["multimodal_mismatch"])
    assert "--limit-mm-per-prompt image=3" in running.lines[-1]


def test_an_image_count_that_fails_is_lowered_with_degrade_all(play, standin):
    running = play("image-count", "--degrade", "all", when="arg('--limit-mm-per-prompt') != 'image=3'")
    running.wait_until_serving()
    assert added(standin) == ["--limit-mm-per-prompt=image=3"]


def test_a_worker_that_vanishes_at_start_gets_one_retry(play, guard, standin):
    running = play("worker-vanished")
    assert (running.wait(), added(standin), causes(guard)) == (75, [], ["silent_death"] * 2)
    assert all(place in running.lines[-1] for place in ("host memory", "/dev/shm", "kernel log"))


def test_recovery_converges_across_runs_of_vguard_and_undoes_what_breaks_the_start(guard, standin):
    """As under systemd or Kubernetes with `--max-restarts 0`."""
    no_cache = engine_error("ValueError: No available memory for the cache blocks.", "initialize", "exit 1")
    standin.script({"crash": GPU_OOM}, {"fail": no_cache}, {})
    port = free_port()

    def run():
        args = ("--gpu-memory-utilization", "0.9", "--max-num-seqs", "64", "--max-num-batched-tokens", "512")
        return guard.serve(*args, options=["--max-restarts", "0", "--drain-timeout", "0"], port=port)

    first = run()
    first.wait_until_serving()
    fatal_request(first)
    assert first.wait() == 75
    second = run()
    assert second.wait() == 75
    assert second.said("0.85 -> 0.9 (undone")
    run().wait_until_serving()
    cut, fewer = "--gpu-memory-utilization=0.85", "--max-num-seqs=32"
    assert [[word for word in start["argv"] if "=" in word] for start in standin.starts] == [[], [cut, fewer], [fewer]]


def test_a_new_run_drops_a_guess_that_has_served_for_a_day(guard, standin):
    args = ("--max-num-seqs", "64")
    port = free_port()
    running = guard.serve(*args, port=port)
    running.wait_until_serving()
    os.kill(standin.starts[0]["children"][0], signal.SIGKILL)
    running.wait_until_serving(2)
    assert (added(standin), running.stop()) == (["--max-num-seqs=32"], 0)
    [path] = guard.state_dir.glob("*/history.json")
    history = json.loads(path.read_text())
    path.write_text(json.dumps(history | {"served_at": history["served_at"] - 86400, "failures": []}))
    running = guard.serve(*args, port=port)
    running.wait_until_serving()
    assert running.said("saved settings are dropped (--max-num-seqs): a guess ends after a day")
    assert standin.starts[2]["argv"] == standin.starts[0]["argv"]
