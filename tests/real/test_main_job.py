"""The main job on real vLLM."""

import os
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT, is_running, wait_for
from tests.support.real import START_TIMEOUT, load, titled

pytestmark = pytest.mark.real


def vllm_processes(running):
    top = psutil.Process(running.status()["vllm_pid"])
    return top, top.parent().children(recursive=True)


def shm_files_of(processes):
    """Those that exist and that one of the processes maps. By inode: a semaphore is mapped under another name."""
    lines = [line for process in processes for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines()]
    inodes = {int(line.split()[4]) for line in lines if " /dev/shm/" in line}
    return [entry.path for entry in os.scandir("/dev/shm") if entry.inode() in inodes]


def kill_and_recover(running, choose, count):
    wait_for(lambda: running.status()["state"] == "serving", "the status")
    top, old = vllm_processes(running)
    files = shm_files_of(old)
    with load(running.url) as flowing:
        assert flowing.wait(START_TIMEOUT)
        choose(top).kill()
        running.wait_for_line("vguard: cause:", count)
    running.wait_until_serving(count + 1, START_TIMEOUT)
    assert running.complete().json()["choices"][0]["text"]
    assert not [process for process in old if process.is_running()]
    assert not [path for path in files if os.path.exists(path)]
    listeners = [
        one for one in psutil.net_connections("tcp") if one.status == "LISTEN" and one.laddr[1] == running.port
    ]
    assert {one.pid for one in listeners} <= {process.pid for process in running.tree()}
    return files


def test_one_process_comes_back_from_each_kill_and_stops_during_a_stream(real, real_guard):
    running = real_guard.serve(*real.ARGS, "--max-num-batched-tokens", "512", model=real.gpt2)
    running.wait_until_serving(timeout=START_TIMEOUT)
    kill_and_recover(running, lambda top: titled(running, "EngineCore")[0], 1)
    assert "silent_death" in running.said("vguard: cause:")[0]
    assert running.status()["degraded"]
    kill_and_recover(running, lambda top: top, 2)

    _, processes = vllm_processes(running)
    with load(running.url, max_tokens=900) as flowing:
        assert flowing.wait(START_TIMEOUT)
        assert running.stop() == 0
    assert not any(map(is_running, processes))
    assert len(running.said("vguard: cause:")) == 2


def test_tensor_parallel_comes_back_from_each_kill_and_dies_with_vguard(real, real_guard):
    running = real_guard.serve(*real.ARGS, "-tp", "2", model=real.gpt2)
    running.wait_until_serving(timeout=START_TIMEOUT)
    assert kill_and_recover(running, lambda top: titled(running, "EngineCore")[0], 1)
    assert kill_and_recover(running, lambda top: titled(running, "Worker_TP1")[0], 2)
    assert kill_and_recover(running, lambda top: top, 3)
    assert all("silent_death" in line for line in running.said("vguard: cause:"))

    _, processes = vllm_processes(running)
    files = shm_files_of(processes)
    running.process.kill()
    wait_for(lambda: not any(map(is_running, processes)), "vLLM to end")
    wait_for(lambda: not any(map(os.path.exists, files)), "its files to go")


def test_a_small_shm_is_refused_with_the_size_to_use(real, real_guard):
    wrap = [ROOT / "tests/cpu_vllm/isolated.sh"]
    running = real_guard.serve(*real.ARGS, "-tp", "2", model=real.gpt2, wrap=wrap, env={"SHM": "64M"})
    assert running.wait() == 78
    [line] = running.said("error [shm-size]")
    assert "--shm-size" in line
    assert "emptyDir" in line
    assert running.stdout == ""


def test_the_demo(real):
    result = subprocess.run(
        [ROOT / "scripts/demo.sh"], capture_output=True, text=True, env={**os.environ, **real.QUICK}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("-> ' Paris") == 2
    assert "cause: silent_death" in result.stdout
    assert "vguard: change --" in result.stdout
