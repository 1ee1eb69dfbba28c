import contextlib
import shutil
import subprocess
import sys

import psutil
import pytest

from tests.nvml.launches import launch_with
from tests.support import wait_for
from vguard.engine.process import snapshot
from vguard.engine.process.snapshot import traffic_of

CHILD = """
import sys
def wait_for_a_peer():
    print(flush=True)
    for line in sys.stdin:
        open(line.strip(), "wb", buffering=0).write(bytes(2**20))
        print(flush=True)
wait_for_a_peer()
"""


@pytest.fixture
def child():
    command = [sys.executable, "-c", CHILD, "--api-key", "hunter2"]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdout.readline()
        yield process
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    ("command", "role"),
    [
        ("VLLM::EngineCore_DP0", "engine"),
        ("ray::RayWorkerWrapper", "engine"),
        ("/opt/gcc/bin/python3.12 /opt/bin/vllm serve raylet-model", "engine"),
        ("/usr/bin/python3 /usr/bin/vllm serve /models/compile_worker", "engine"),
        ("python -c from multiprocessing.spawn import spawn_main", "engine"),
        ("python -c multiprocessing.resource_tracker", "other"),
        ("tee /var/log/vllm.log", "other"),
        ("/usr/local/cuda/bin/nvcc -c a.cu", "compiler"),
        ("x86_64-linux-gnu-g++-12 a.cpp", "compiler"),
        ("/site/triton/backends/nvidia/bin/ptxas a.ptx", "compiler"),
        ("/site/triton/backends/nvidia/bin/ptxas-blackwell a.ptx", "compiler"),
        ("python /site/torch/_inductor/compile_worker/__main__.py", "compiler pool"),
        ("/site/ray/core/src/ray/raylet/raylet --port=1", "ray daemon"),
        ("python -u /site/ray/_private/log_monitor.py", "ray daemon"),
    ],
)
def test_roles(command, role):
    assert snapshot.role_of("", command.split()) == role


def test_a_stopped_process(child):
    assert snapshot.stopped_process(snapshot.look_at([child])) is None
    child.suspend()
    name = wait_for(lambda: snapshot.stopped_process(snapshot.look_at([child])), "the stop").name
    assert name.endswith(f"(pid {child.pid})")
    (line,) = snapshot.describe_processes([child], over=0.01)
    assert line.startswith(f"{name}: stopped, CPU time ")


@pytest.mark.parametrize(
    ("states", "with_all_others"),
    [
        (("sleeping", "stopped"), False),
        (("stopped", "stopped"), True),
        (("sleeping", psutil.STATUS_TRACING_STOP), None),
    ],
)
def test_a_stop_by_a_signal_of_one_process_or_of_all_and_by_a_tracer(states, with_all_others):
    looks = [snapshot.ProcessSnapshot((pid, pid), "python", "engine", state, 0) for pid, state in enumerate(states)]
    stopped = snapshot.stopped_process([*looks, snapshot.ProcessSnapshot((9, 9), "bash", "other", "sleeping", 0)])
    assert (stopped and stopped.with_all_others) is with_all_others


@pytest.mark.parametrize(
    ("state", "seconds", "counts"), [("stopped", 4.0, False), ("stopped", 4.1, True), ("running", 4.0, True)]
)
def test_a_process_that_runs_between_its_stops_is_only_slowed_down(state, seconds, counts):
    before = snapshot.ProcessSnapshot((1, 1), "python", "engine", state, seconds)
    now = snapshot.ProcessSnapshot((1, 1), "python", "engine", "stopped", 4.1)
    assert bool(snapshot.stopped_process([now], [before])) == counts


@pytest.mark.parametrize("name", ["python", "vllm-rs"])
def test_the_api_servers_work_counts_behind_a_wrapper(name):
    looks = [
        snapshot.ProcessSnapshot((pid, pid), name, role, "running", seconds)
        for pid, (name, role, seconds) in enumerate(
            [("python", "engine", 0), (name, "other", 1), ("VLLM::EngineCore", "engine", 2), ("nvcc", "compiler", 4)]
        )
    ]
    assert snapshot.cpu_use([], looks, 4, engines={2}).api_server == 1


def test_a_process_that_is_gone(child):
    child.kill()
    child.wait()
    assert snapshot.describe_processes([child], over=0) == []
    assert traffic_of([child]) == {}


def test_a_running_compiler(tmp_path):
    (tmp_path / "nvcc").symlink_to(shutil.which("cat"))
    with psutil.Popen([tmp_path / "nvcc"], stdin=subprocess.PIPE) as compiler:
        wait_for(lambda: snapshot.is_compiling([], snapshot.look_at([compiler])), "the compiler to be seen")


def test_a_pool_of_compile_workers_counts_only_while_it_works():
    before, after = (
        [snapshot.ProcessSnapshot((1, 0), "python", "compiler pool", "sleeping", cpu)] for cpu in (5.0, 5.8)
    )
    assert snapshot.is_compiling(before, after)
    assert not snapshot.is_compiling(after, after)


def test_traffic(child, tmp_path):
    (before,) = traffic_of([child]).values()
    child.stdin.write(f"{tmp_path}/weights\n".encode())
    child.stdout.readline()
    (after,) = traffic_of([child]).values()
    assert after.written - before.written >= 2**20
    assert after.resident > 2**20


def test_the_stack_of_a_stopped_process_without_its_arguments(child):
    py_spy = snapshot.find_py_spy(launch_with()) or pytest.skip("py-spy is not installed")
    child.suspend()
    text = "\n".join(snapshot.describe_stacks([child], py_spy, 60))
    if "CAP_SYS_PTRACE" in text:
        pytest.skip("py-spy may not read other processes here")
    assert "wait_for_a_peer" in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("script", "timeout", "expected"),
    [
        ("exec sleep 600", 0.1, "did not finish"),
        ("echo 'Permission Denied: Try running again with elevated permissions' >&2; exit 1", 60, "CAP_SYS_PTRACE"),
        ("exit 1", 60, "could not read it"),
    ],
)
def test_a_py_spy_that_fails(child, tmp_path, script, timeout, expected):
    (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "py-spy").chmod(0o755)
    (line,) = snapshot.describe_stacks([child], str(tmp_path / "py-spy"), timeout)
    assert expected in line
