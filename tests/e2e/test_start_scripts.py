"""vguard in a shell script or a terminal."""

import contextlib
import fcntl
import json
import os
import pty
import select
import signal
import subprocess
import time

import psutil
import pytest

from tests.deploy.listeners import NotifySocket
from tests.standin.endings import GPU_OOM
from tests.support import is_running, wait_for


def recovers(running, standin):
    """Whether a completion is answered again after a crash. Reads none of vguard's output."""

    path = running.guard.state_dir / str(running.port) / "status.json"

    def serving(restarts):
        status = json.loads(path.read_text()) if path.exists() else {}
        return (status.get("state"), status.get("restarts")) == ("serving", restarts) and status

    running.wait_until(lambda: serving(0), "the first start")
    standin.crash(GPU_OOM)
    status = running.wait_until(lambda: serving(1), "the restart")
    return running.complete().status_code == 200 and status["last_incident"]["cause"] == "gpu_oom"


def test_under_nohup_it_outlives_the_shell_and_a_hangup(guard, standin, tmp_path):
    log = tmp_path / "log"
    log.write_text("yesterday\n")
    script = 'nohup "$@" >> log 2>&1 & echo $! > pid'
    shell = guard.serve(wrap=["sh", "-c", script, "sh"], start_new_session=True)
    assert shell.wait() == 0
    vguard = psutil.Process(int((tmp_path / "pid").read_text()))
    try:
        wait_for(lambda: "vguard: serving" in log.read_text(), "the first start")
        vguard.send_signal(signal.SIGHUP)
        standin.crash(GPU_OOM)
        wait_for(lambda: log.read_text().count("vguard: serving") == 2, "the restart")
        assert shell.complete().status_code == 200
    finally:
        vguard.terminate()
        wait_for(lambda: not is_running(vguard), "vguard to stop")
    assert standin.living() == []
    text = log.read_text()
    marks = ("yesterday", "CUDA out of memory", "EngineDeadError", "vguard: cause: gpu_oom", "shutdown complete")
    assert sorted(marks, key=text.index) == list(marks)


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-", ">/dev/full 2>&1"])
def test_with_output_that_cannot_be_written_it_still_diagnoses_and_recovers(guard, standin, redirection):
    running = guard.serve(wrap=["sh", "-c", f'exec "$@" {redirection}', "sh"])
    assert recovers(running, standin)
    assert running.stop() == 0
    assert "Traceback" not in running.stderr


def test_a_reader_that_goes_away_takes_nothing_with_it(guard, standin):
    running = guard.serve(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert running.process.stdout.readline()
    running.process.stdout.close()
    assert recovers(running, standin)
    assert running.stop() == 0


@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]], ids=["stdout", "both"])
def test_with_a_stalled_reader_it_still_recovers_and_stops(guard, standin, streams):
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb", buffering=0) as pipe:
        pipe.write(b"\n" * fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
        running = guard.serve(**dict.fromkeys(streams, pipe))
        assert recovers(running, standin)
        assert running.stop() == 0
    assert standin.living() == []


def test_vllm_blocked_on_a_stalled_reader_is_not_hung_and_still_stops(guard, standin, tmp_path):
    standin.script({"start_log": ["x" * 999] * 20_000})
    with NotifySocket(tmp_path / "n") as systemd:
        env = {"NOTIFY_SOCKET": systemd.address, "WATCHDOG_USEC": 60_000_000}
        running = guard.serve(options=["--start-timeout", 3], env=env, stdout=subprocess.PIPE)
        with running.process.stdout:
            standin.wait_for_start(1)
            blocked_at = time.monotonic()

            def outlasted_the_timeout():
                return systemd.take() and time.monotonic() > blocked_at + 5

            running.wait_until(outlasted_the_timeout, "the loop to turn past the start timeout")
            assert all(line.startswith("starting") for line in systemd.values("STATUS"))
            assert running.stop() == 0
    assert (len(standin.starts), standin.living()) == (1, [])


class Terminal:
    """vguard as the foreground job of a pseudo-terminal."""

    def __init__(self, guard, *options):
        self.keyboard, far_end = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), far_end)
        self.running = guard.serve(options=options, wrap=["setsid", "--ctty"], **streams)
        os.close(far_end)
        self.screen = b""

    def wait_for(self, text):
        def shown():
            with contextlib.suppress(OSError):
                while select.select([self.keyboard], [], [], 0)[0]:
                    self.screen += os.read(self.keyboard, 65536)
            return text.encode() in self.screen

        self.running.wait_until(shown, f"{text!r} on the terminal")


def test_ctrl_c_stops_vllm_in_order_and_restarts_nothing(guard, standin):
    terminal = Terminal(guard)
    terminal.wait_for("vguard: serving")
    os.write(terminal.keyboard, b"\x03")
    terminal.wait_for("Application shutdown complete")
    assert terminal.running.wait() == 0
    os.close(terminal.keyboard)
    assert b"Traceback" not in terminal.screen
    assert (len(standin.starts), standin.living()) == (1, [])


def test_a_second_ctrl_c_does_not_wait(guard, standin):
    standin.script({"ignore_term": True})
    terminal = Terminal(guard, "--stop-timeout", "1h")
    terminal.wait_for("vguard: serving")
    os.write(terminal.keyboard, b"\x03")
    terminal.wait_for("vguard: stopping")
    time.sleep(0.2)  # a person's pace: within 50 ms, vguard takes it for the same signal sent twice
    os.write(terminal.keyboard, b"\x03")
    assert terminal.running.wait() == 0
    os.close(terminal.keyboard)
    assert standin.living() == []


def test_closing_the_terminal_leaves_no_vllm_behind(guard, standin):
    terminal = Terminal(guard)
    terminal.wait_for("vguard: serving")
    os.close(terminal.keyboard)
    assert terminal.running.wait() == 0
    assert standin.living() == []


def test_two_instances_on_one_node_leave_each_other_alone(guard, standin):
    quiet = guard.serve("-tp", 2, options=["--name", "quiet"])
    quiet.wait_until_serving()
    troubled = guard.serve("-tp", 2, options=["--name", "troubled"])
    troubled.wait_until_serving()
    standin.crash(GPU_OOM)
    troubled.wait_until_serving(2)
    troubled.wait_until(lambda: troubled.status("--name", "troubled")["degraded"], "the status")
    assert troubled.stop() == 0

    status, start = quiet.status("--name", "quiet"), standin.starts[0]
    assert (status["state"], status["restarts"], status["degraded"]) == ("serving", 0, {})
    assert quiet.complete().status_code == 200
    assert {process.pid for process in standin.living()} == {start["pid"], *start["children"]}
    assert all(map(os.path.exists, start["shm_files"]))


def test_a_script_that_runs_twice_does_not_disturb_its_first_server(guard, standin):
    first = guard.serve()
    first.wait_until_serving()
    second = guard.serve(port=first.port)
    assert second.wait() == 75
    assert second.said(str(first.pid))
    assert first.complete().status_code == 200
    assert len(standin.starts) == 1
    first.wait_until(lambda: first.status()["state"] == "serving", "the status")
