"""Whatever is wrong with the state folder, vLLM serves and no earlier incident is lost."""

# ruff: noqa: F811

import json

import pytest

from tests.standin.endings import ENGINE_BUG, GPU_OOM
from tests.store.support import INCIDENT, disk  # noqa: F401
from tests.support import wait_for
from vguard.store.instance import InstanceStore


def corrupt(disk):
    for name in ("lock", "status.json", "history.json", "control.sock", "incidents/20260102-000000.json"):
        (disk.path / "one" / name).write_bytes(b'{"format": 1, "\xff')


@pytest.mark.parametrize(
    ("harm", "warning"),
    [
        (corrupt, "is not valid JSON"),
        (lambda disk: disk.make_read_only(), "Read-only file system"),
        (lambda disk: disk.fill(), "No space left"),
    ],
    ids=["corrupt", "read-only", "full"],
)
def test_vllm_is_served_and_recovered(guard, standin, disk, harm, warning, said):
    store = InstanceStore.open(disk.path, "one", {})
    store.save_incident(INCIDENT)
    store.close()
    assert said == []
    harm(disk)
    guard.env.update(VGUARD_STATE_DIR=str(disk.path), VGUARD_NAME="one")
    running = guard.serve()
    running.wait_until_serving()
    standin.crash(GPU_OOM)
    running.wait_until_serving(2)
    assert running.complete().status_code == 200
    wait_for(lambda: guard.run("status").returncode == 0, "a status that says serving")
    assert guard.run("reset").returncode == 0
    running.wait_for_line("dropped on request")
    assert running.stop() == 0
    assert running.said(warning)
    assert json.loads(guard.run("incidents", "--json").stdout)["incidents"][0]["id"] == INCIDENT.id


def test_a_second_vguard_is_refused_and_a_killed_one_leaves_no_lock_and_no_false_status(guard, standin):
    guard.env["VGUARD_NAME"] = "one"
    first = guard.serve()
    first.wait_until_serving()
    standin.crash(ENGINE_BUG)
    first.wait_until_serving(2)
    second = guard.serve()
    assert (second.wait(), len(standin.starts)) == (75, 2)
    assert second.said(f"pid {first.pid}")
    wait_for(lambda: first.status()["state"] == "serving", "the first one's status")
    first.process.kill()
    first.wait()
    assert first.status()["state"] == "failed"
    third = guard.serve()
    third.wait_until_serving()
    assert third.status()["last_incident"]["cause"] == "engine_bug"
