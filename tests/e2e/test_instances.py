"""`status`, `incidents`, `restart` and `reset`."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from tests.standin.endings import GPU_OOM
from tests.store.support import HISTORY, INCIDENT, STATUS
from tests.support import wait_for
from tests.support.guard import VGUARD
from vguard.store.instance import InstanceStore


@pytest.fixture
def instance(guard, said):
    """Makes an instance that this process holds, or with `state="stopped"` one that has ended."""
    stores = []

    def instance(name, state="serving"):
        stores.append(store := InstanceStore.open(guard.state_dir, name, {}))
        store.save_history(HISTORY)
        store.save_incident(INCIDENT)
        store.save_status(replace(STATUS, name=name, state=state))
        if state == "stopped":
            store.close()
        assert said == []
        return store

    yield instance
    for store in stores:
        store.close()


def test_reset_leaves_a_serving_engine_alone_and_restart_brings_the_users_settings_back(guard, standin):
    guard.env["VGUARD_STATE_DIR"] = str(guard.state_dir / ("longer-than-a-socket-address" * 4))
    running = guard.serve("--api-key", "sesame-1234")
    running.wait_until_serving()
    running.client.headers["Authorization"] = "Bearer sesame-1234"
    standin.crash(GPU_OOM)
    running.wait_until_serving(2)
    report = wait_for(
        lambda: (text := guard.run("incidents", "last").stdout) and "did not serve" not in text and text, "it"
    )
    assert "sesame" not in report
    remedies = [word for word in standin.starts[1]["argv"] if word not in standin.starts[0]["argv"]]
    assert remedies
    assert report.split("\n")[-2].endswith(" ".join(remedies))
    assert guard.run("reset").returncode == 0
    running.wait_for_line("dropped on request")
    assert (running.complete().status_code, len(standin.starts)) == (200, 2)
    assert guard.run("restart").returncode == 0
    running.wait_until_serving(3)
    assert standin.starts[2]["argv"] == standin.starts[0]["argv"]
    assert running.stop() == 0
    assert running.status()["degraded"] == {}


def test_with_no_instance_it_says_where_it_looked(guard):
    result = guard.run("--name", "nobody-has-this", "status", "--json")
    document = json.loads(result.stdout)
    assert (result.returncode, document["state"], document["last_incident"]) == (3, "stopped", None)
    assert f"looked in {guard.state_dir}, /var/lib/vguard" in result.stderr
    assert not guard.state_dir.exists()


def test_a_name_is_needed_only_when_several_run(guard, instance):
    instance("old", "stopped")
    instance("blue")
    result = guard.run("status")
    assert (result.returncode, result.stdout.split()[:2]) == (0, ["blue:", "serving"])
    assert "\x1b" not in result.stdout
    instance("green", "starting")
    result = guard.run("restart")
    assert result.returncode == 2
    assert all(word in result.stderr for word in ("blue (serving", "green (starting", "--name"))
    result = guard.run("--name", "green", "--json", "status")
    assert (result.returncode, json.loads(result.stdout)["state"]) == (3, "starting")


def test_a_name_may_follow_the_command(guard, instance):
    instance("blue")
    instance("8001", "stopped")
    instance("green", "starting")
    for words in (["green"], ["--name", "green"]):
        result = guard.run("status", *words, "--json", env={"VGUARD_NAME": "blue"})
        assert (result.returncode, json.loads(result.stdout)["name"]) == (3, "green")
    assert "incidents" in json.loads(guard.run("incidents", "8001", "--json").stdout)
    for words in (["blue", "last"], ["--name", "blue", "2026"]):
        assert json.loads(guard.run("incidents", "--json", *words).stdout)["id"] == INCIDENT.id
    assert "vguard incidents NAME" in guard.run("incidents", "last").stderr
    assert "no instance named bleu" in guard.run("incidents", "bleu").stderr
    for words in (["--name", "blue", "reset", "8001"], ["reset", ""]):
        assert guard.run(*words).returncode == 2
    assert "dropped --max-model-len" in guard.run("reset", "8001").stderr


def test_several_instances_are_listed_and_all_that_run_must_serve(guard, instance):
    def listed():
        result = guard.run("status", "--json")
        document = json.loads(result.stdout)
        return result.returncode, document.get("name"), [each["name"] for each in document["instances"]]

    instance("old", "stopped")
    instance("older", "stopped")
    assert listed() == (3, None, ["old", "older"])
    instance("blue")
    assert listed() == (0, "blue", ["blue", "old", "older"])
    green = instance("green")
    assert listed() == (0, None, ["blue", "green", "old", "older"])
    green.save_status(replace(STATUS, name="green", state="restarting", reason="gpu_oom: it ran out"))
    result = guard.run("status")
    assert (result.returncode, result.stdout.split("\n")[2].split()[:2]) == (3, ["green", "restarting"])
    assert "green: gpu_oom: it ran out" in result.stdout


def test_instances_that_start_together_on_one_gpu_are_both_warned_and_both_serve(guard, nvml):
    nvml.add(count=3)
    blue = guard.serve("-tp", "2", options=("--name", "blue"), env={**nvml.env, "CUDA_VISIBLE_DEVICES": "0,1"})
    green = guard.serve(options=("--name", "green"), env={**nvml.env, "CUDA_VISIBLE_DEVICES": f"{nvml.uuid(1)},0"})
    for running, other in ((blue, "green"), (green, "blue")):
        running.wait_for_line(f"the instance {other} also claims GPU 1. ")
        running.wait_until_serving()
        assert len(running.said("also claims")) == 1
    assert "green also claims GPU 1\n" in guard.run("status", "blue").stdout
    green.process.kill()
    green.wait()
    assert "also claims" not in guard.run("status").stdout


def test_while_down_the_reason_is_the_failure_and_its_command_starts_the_same_server(guard, standin):
    standin.script({}, {"hold": True}, {})
    env = {"CUDA_VISIBLE_DEVICES": "1", "HF_TOKEN": "sesame-1234"}
    running = guard.serve("--chat-template", "a 'b'\n{{c}}", options=("--name", "blue", "--max-restarts", "7"), env=env)
    running.wait_until_serving()
    standin.crash(GPU_OOM)
    second = standin.wait_for_start(2)
    status = running.wait_until(lambda: (now := running.status())["vllm_pid"] == second["pid"] and now, "the restart")
    assert (status["reason"], status["model"]) == ("gpu_oom: the restart leaves more GPU memory free", "some/model")
    assert running.stop() == 0
    command = guard.run("incidents", "last").stdout.split("\n")[-2]
    assert "sesame" not in command
    assert " vguard --name blue --max-restarts 7 serve some/model " in command
    shell = {"PATH": f"{Path(VGUARD).parent}:{os.defpath}", "HF_TOKEN": "sesame-1234"}
    script = f"{command} & trap 'kill $!; wait' EXIT; read"
    with subprocess.Popen(["bash", "-c", script], env=shell, stdin=subprocess.PIPE):
        third = standin.wait_for_start(3)
    assert (sorted(third["argv"]), third["env"].items() >= env.items()) == (sorted(second["argv"]), True)


def test_an_ended_instance_can_be_read_and_reset_but_not_restarted(guard, instance):
    store = instance("old", "stopped")
    assert guard.run("incidents").stdout.split("\n")[1].split()[0] == INCIDENT.id
    assert json.loads(guard.run("incidents", "--json", "2026").stdout)["outage_seconds"] == 42.5
    wrong = guard.run("incidents", "1999")
    assert (wrong.returncode, wrong.stderr.count("\n")) == (2, 1)
    assert guard.run("restart").returncode == 3
    assert "dropped --max-model-len, --gpu-memory-utilization" in guard.run("reset").stderr
    assert (store.load_history().changes, store.recent_incidents(1)) == ((), [INCIDENT])
    assert json.loads(guard.run("status", "--json").stdout)["degraded"] == {}


# The interpreter may lie where that user cannot read, so all that is needed is imported first.
AS_NOBODY = """
import importlib, locale, os, sys, tabulate
from vguard.cli.main import main
importlib.import_module("vguard.cli." + sys.argv[1])
os.setgroups([])
os.setgid(65534)
os.setuid(65534)
main()
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_sees_the_status_and_nothing_more(guard, standin):
    def as_nobody(word):
        command = [sys.executable, "-c", AS_NOBODY, word]
        return subprocess.run(command, env=guard.env, capture_output=True, text=True, cwd="/")

    with tempfile.TemporaryDirectory() as root:
        os.chmod(root, 0o755)
        guard.env.update(VGUARD_STATE_DIR=root, VGUARD_NAME="one")
        running = guard.serve()
        running.wait_until_serving()
        standin.crash(GPU_OOM)
        running.wait_until_serving(2)
        wait_for(lambda: "serving for" in as_nobody("status").stdout, "the status")
        refused = [as_nobody(word) for word in ("incidents", "restart", "reset", "reload", "stop")]
        Path(root, "one/control.sock").chmod(0o666)  # as on a file system that has no modes
        refused += map(as_nobody, ("restart", "reload", "stop"))
        assert [(result.returncode, "owner and root" in result.stderr) for result in refused] == [(2, True)] * 8
        assert (running.complete().status_code, running.stop(), len(standin.starts)) == (200, 0, 2)
        assert running.status()["degraded"]
