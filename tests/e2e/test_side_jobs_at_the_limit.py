"""The side jobs while the host's process limit is really reached."""

import json
import resource
import subprocess

from tests.deploy.listeners import Receiver
from tests.deploy.sandbox import STRANGER, as_user, init_of, sandbox
from tests.standin.endings import ENGINE_BUG


def limit(process, count):
    subprocess.run([*as_user(STRANGER), "prlimit", f"--pid={process.pid}", f"--nproc={count}:"], check=True)


def test_they_report_it_and_work_again(guard, standin, nvml, nvml_library):
    nvml.add()
    wrap = sandbox(guard.folder, "--ro-bind", nvml_library, "/run/nvml", own_pids=False)
    nvml_library.chmod(0o755)
    env = {**nvml.env, "LD_LIBRARY_PATH": "/run/nvml"}
    with Receiver() as receiver:
        running = guard.serve(options=["--webhook", receiver.url, "--name", "llama"], wrap=wrap, env=env)
        running.wait_until_serving()
        vguard = init_of(running.pid)
        (reader,) = (child for child in vguard.children() if "vguard.host.gpu.nvml_child" in child.cmdline())
        limit(vguard, 1)
        reader.kill()
        running.wait_for_line("the NVML reader does not start")
        running.wait_for_line("process limit")
        assert guard.run("reset").returncode == 0
        assert running.complete().status_code == 200

        hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        limit(vguard, "unlimited" if hard == resource.RLIM_INFINITY else hard)
        running.wait_for_line("the GPUs are watched again")
        assert len(standin.starts) == 1
        standin.crash(ENGINE_BUG)
        running.wait_until(lambda: receiver.events == ["incident", "recovery"], "the webhook")
    status = guard.state_dir / "llama/status.json"
    running.wait_until(lambda: json.loads(status.read_text())["restarts"] == 1, "the status file")
    vguard.terminate()
    assert running.wait() == 0
