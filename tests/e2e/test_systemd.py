"""vguard as a systemd service: on a socket like systemd's, and under the real one with the shipped unit."""

import json
import os
import re
import time

import pytest

from tests.deploy.listeners import NotifySocket
from tests.deploy.manager import ENV, Manager
from tests.deploy.sandbox import STRANGER, inside, standin_processes
from tests.deploy.tools import succeed
from tests.standin.endings import GPU_OOM
from tests.support import ROOT, is_running, wait_for
from tests.support.guard import VGUARD


@pytest.mark.parametrize("abstract", [False, True], ids=["path", "abstract"])
def test_systemd_hears_of_a_start_a_recovery_and_a_stop(guard, standin, tmp_path, abstract):
    standin.script({"hold": True})
    with NotifySocket(f"@vguard-test/{os.urandom(8).hex()}" if abstract else tmp_path / "n") as systemd:
        # As systemd does, the shell names the process that becomes vguard.
        wrap = ["sh", "-c", 'WATCHDOG_PID=$$ exec "$@"', "sh"]
        running = guard.serve(env={"NOTIFY_SOCKET": systemd.address, "WATCHDOG_USEC": 60_000_000}, wrap=wrap)
        start = standin.wait_for_start(1)
        assert not {"NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"} & set(start["env"])

        pings = len(systemd.values("WATCHDOG"))
        running.wait_until(lambda: len(systemd.values("WATCHDOG")) > pings, "a ping during the start")
        assert systemd.values("EXTEND_TIMEOUT_USEC")
        assert not systemd.values("READY")

        standin.release()
        running.wait_until(lambda: systemd.values("READY"), "READY=1")
        assert running.complete().status_code == 200

        standin.crash(GPU_OOM)
        running.wait_until(lambda: systemd.values("STATUS")[-1].startswith("serving, degraded"), "the recovery")
        assert any(line.startswith("restarting") and "gpu_oom" in line for line in systemd.values("STATUS"))

        assert running.stop() == 0
        assert systemd.values("READY") == systemd.values("STOPPING") == ["1"]


@pytest.fixture
def service(tmp_path, standin):
    """Starts a real systemd that has the shipped unit and example, moved to this test's paths."""
    managers = []

    def service(more_args="", mode="act"):
        unit = (ROOT / "configs/systemd/vguard@.service").read_text()
        unit = unit.replace("/opt/vllm/bin/vguard", VGUARD).replace("/etc/vguard", str(tmp_path))
        unit = unit.replace("/opt/vllm/bin", str(standin.bin)).replace("User=vllm\n", "")
        (tmp_path / "units").mkdir()
        (tmp_path / "units/vguard@.service").write_text(
            f"{unit}[Service]\nStandardOutput=append:{tmp_path}/systemd.log\n"
        )
        example = (ROOT / "configs/systemd/example.env").read_text().replace(" --port", f" {more_args} --port")
        (tmp_path / "llama.env").write_text(example + f"VGUARD_VLLM={standin.executable}\nVGUARD_MODE={mode}\n")
        managers.append(Manager(tmp_path, "vguard@llama.service"))
        managers[-1].wait_until_up()
        managers[-1].systemctl("start", "--no-block")
        return managers[-1]

    yield service
    for manager in managers:
        manager.close()


def test_the_unit_under_real_systemd(service, standin):
    standin.script({"hold": True})
    manager = service()
    assert json.loads(standin.wait_for_start(1)["argv"][-2]) == {"temperature": 0.6}
    assert manager.show()["ActiveState"] == "activating"
    standin.release()
    first = manager.wait_for(ActiveState="active", StatusText="serving")
    fed = "WatchdogTimestampMonotonic"
    wait_for(lambda: int(manager.show()[fed]) > int(first[fed]), "systemd to take a watchdog ping")

    standin_processes(manager.init, standin)[1].kill()
    standin.wait_for_start(2)
    wait_for(lambda: re.match("serving.*silent_death", manager.show()["StatusText"]), "the recovery")
    manager.wait_for(MainPID=first["MainPID"], NRestarts="0", ActiveState="active")

    def status_in_another_users_shell():
        words = [*inside(manager.init, STRANGER + 1), VGUARD, "status", "--json"]
        return json.loads(succeed("sh", "-c", '"$@" || test $? = 3', "sh", *words, env={"PATH": os.defpath}))

    wait_for(lambda: status_in_another_users_shell()["state"] == "serving", "the status")
    assert status_in_another_users_shell()["name"] == "llama"

    processes = standin_processes(manager.init, standin)
    manager.systemctl("stop")
    manager.wait_for(ActiveState="inactive", Result="success")
    assert not any(map(is_running, processes))


@pytest.mark.lengthy
def test_systemctl_reload_takes_up_edited_arguments_however_long_that_takes(service, standin, tmp_path):
    standin.script({}, {"hold": True}, {"fail": GPU_OOM}, {})
    manager, file = service(), tmp_path / "llama.env"
    first = manager.wait_for(ActiveState="active")
    with open(tmp_path / "units/vguard@.service", "a") as unit:
        unit.write("TimeoutStartSec=8\n")
    succeed(*inside(manager.init, STRANGER), "systemctl", "--user", "daemon-reload", env=ENV)
    example = file.read_text()

    file.write_text(example.replace(" --port", " --seed 7 --port") + "VLLM_API_KEY=sesame-123456\n")
    manager.systemctl("reload", "--no-block")
    assert "7" in standin.wait_for_start(2)["argv"]
    time.sleep(8)  # systemd's own limit has to pass
    assert manager.show()["ActiveState"] == "reloading"
    standin.release()
    manager.wait_for(ActiveState="active", ReloadResult="success")
    log = manager.log.read_text()
    assert ("differ from vguard's: VLLM_API_KEY\n" in log, "sesame" in log, "last until" in log) == (True, False, False)

    for words in ("--max-num-seqs many", "--seed 13"):  # refused, and rolled back
        file.write_text(example.replace(" --port", f" {words} --port"))
        with pytest.raises(AssertionError, match="Job for"):
            manager.systemctl("reload")
        manager.wait_for(ActiveState="active", MainPID=first["MainPID"], Result="success")
    assert [start["argv"] == standin.starts[1]["argv"] for start in standin.starts] == [False, True, False, True]


def test_real_systemd_does_not_retry_a_hopeless_launch(service):
    unit = service("--bogus-flag").wait_for(ActiveState="failed", ExecMainStatus="78")
    assert "invalid_args" in unit["StatusText"]


def test_real_systemd_tries_again_after_a_give_up(service, standin):
    standin.script({"fail": {"ends": "SIGKILL"}})
    service().wait_for(SubState="auto-restart", ExecMainStatus="75")


def test_real_systemd_keeps_vllm_when_vguard_is_switched_off(service, standin):
    manager = service(mode="off")
    unit = manager.wait_for(ActiveState="active", WatchdogUSec="0")
    assert int(unit["MainPID"]) == standin.wait_for_start(1)["pid"]
