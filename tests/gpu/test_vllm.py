"""The main job on real vLLM and a GPU. The rehearsal runs vLLM on the CPU, and only its GPU memory is made up."""

import contextlib
import json
import os
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.gpu.machine import CUDA_USER, set_environment
from tests.gpu.parked import is_prepared, leave_the_parked_start_alone_on_the_gpu
from tests.gpu.places import CI_LAYOUT, ON_THE_GPU, THOROUGH
from tests.gpu.tiny_model import write_tiny_model
from tests.nvml import GIB
from tests.support import free_port, is_running
from tests.support.guard import Guard
from tests.support.real import RELEASES, START_TIMEOUT, engine_of, load, on_releases
from vguard.core.version import parse_version
from vguard.launch.install import inspect_install
from vguard.releases import features
from vguard.releases.table import has_flag

BUDGET, CACHE = 3 * GIB, GIB
# Eager, since compiling takes minutes.
ARGS = ("--enforce-eager", "--max-model-len", 512, "--max-num-batched-tokens", 2048, "--max-num-seqs", 32)
SETTINGS = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it may have to be compiled or downloaded first
    "VLLM_API_KEY": None,
}


@pytest.fixture
def machine(request, gpu, rehearsal):
    """With vLLM."""
    if not rehearsal:
        if not gpu.machine.cuda["vllm"]:
            pytest.skip(f"vLLM is not installed for {gpu.machine.python}")
        yield gpu.machine
        return
    real, done = request.getfixturevalue("real"), threading.Event()
    find = "import runpy, sys; print(runpy.run_path(sys.argv[1])['find_vllm']())"
    found = subprocess.check_output([real.python, "-c", find, CUDA_USER], text=True).splitlines()[-1]
    thread = threading.Thread(target=charge_for_vllm, args=(rehearsal, real, done))
    thread.start()
    yield replace(gpu.machine, cuda=gpu.machine.cuda | {"vllm": found}, vllm_env=dict(os.environ))
    done.set()
    thread.join()


def charge_for_vllm(rehearsal, real, done):
    """Shows memory on the made-up GPU for as long as a process of vLLM lives, unless it is only prepared."""
    known = set()
    while not done.wait(0.2):
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, OSError):
                if str(real.executable) in process.cmdline() and not is_prepared(process):
                    known |= {process, *process.children(recursive=True)}
        rehearsal.charge({process.pid: CACHE for process in known if is_running(process)})


@pytest.fixture
def vllm_guard(tmp_path, machine):
    guard = Guard(tmp_path, machine.cuda["vllm"])
    # vLLM runs programs of its own environment, such as ninja.
    path = os.pathsep.join([str(Path(machine.cuda["vllm"]).parent), machine.vllm_env.get("PATH", os.defpath)])
    set_environment(guard, machine.vllm_env | {"PATH": path})
    yield guard
    guard.clean_up()


def model_and_memory(gpu, machine, folder):
    version = parse_version(inspect_install([machine.cuda["vllm"]], machine.vllm_env).version_text or "")
    free, total = machine.cuda["free"], machine.cuda["total"]
    # Releases that do not check the free memory count what others hold as their own.
    others = 0 if features.CHECKS_FREE_GPU_MEMORY.holds_for(version) else total - free
    if given := machine.vllm_env.get("VGUARD_TEST_MODEL"):
        model = os.path.abspath(given) if os.path.exists(given) else given
        return model, ("--gpu-memory-utilization", gpu.share_for(others + 0.8 * free))
    args = ("--load-format", "dummy", "--gpu-memory-utilization", gpu.share_for(others + BUDGET))
    # With a fixed size vLLM measures nothing, so another job that frees memory meanwhile cannot fail the start.
    fixed = ("--kv-cache-memory-bytes", CACHE) if has_flag(version, "--kv-cache-memory-bytes") else ()
    return write_tiny_model(folder), (*args, *fixed)


def serving_processes(running, count):
    running.wait_until_serving(count, START_TIMEOUT)
    running.client.timeout = START_TIMEOUT  # the first request may compile kernels
    answer = running.complete(ignore_eos=True)
    assert answer.status_code == 200, answer.text
    assert answer.json()["usage"]["completion_tokens"] == 4
    status = running.wait_until(lambda: (found := running.status())["state"] == "serving" and found, "its status")
    top = psutil.Process(status["vllm_pid"])
    return [top, *top.children(recursive=True)]


def come_back_degraded_from_a_kill_and_stop_with_nothing_left(gpu, machine, vllm_guard, tmp_path):
    model, args = model_and_memory(gpu, machine, tmp_path / "model")
    running = vllm_guard.serve(*ARGS, *args, model=model, env=SETTINGS)
    first = serving_processes(running, 1)
    gpu.wait_until_held(CACHE)

    engine = engine_of(running)
    with load(running.url) as flowing:
        assert flowing.wait(START_TIMEOUT)
        engine.kill()
        assert "silent_death" in running.wait_for_line("vguard: cause:")
    second = serving_processes(running, 2)
    assert not any(map(is_running, first))
    assert running.status()["degraded"]["--max-num-seqs"]["to"] < 32
    gpu.wait_until_held(CACHE)

    assert running.stop() == 0
    assert not any(map(is_running, second))
    assert len(running.said("vguard: cause:")) == 1
    gpu.wait_until_freed()


@pytest.mark.parametrize("rehearsal", [pytest.param("gpu", marks=ON_THE_GPU)], indirect=True)
def test_the_main_job(gpu, machine, vllm_guard, tmp_path):
    come_back_degraded_from_a_kill_and_stop_with_nothing_left(gpu, machine, vllm_guard, tmp_path)


@on_releases(RELEASES[0], RELEASES[-1], in_ci=())
@pytest.mark.parametrize("rehearsal", [pytest.param(CI_LAYOUT, marks=THOROUGH)], indirect=True)
def test_the_main_job_rehearsed(real, gpu, machine, vllm_guard, tmp_path):
    come_back_degraded_from_a_kill_and_stop_with_nothing_left(gpu, machine, vllm_guard, tmp_path)


def park_with_no_gpu_memory_and_take_over(gpu, machine, vllm_guard, tmp_path):
    model, args = model_and_memory(gpu, machine, tmp_path / "model")
    running = vllm_guard.serve(*ARGS, *args, options=["--standby"], model=model, env=SETTINGS)
    serving_processes(running, 1)
    gpu.wait_until_held(CACHE)
    leave_the_parked_start_alone_on_the_gpu(gpu, running, START_TIMEOUT)
    serving_processes(running, 2)
    gpu.wait_until_held(CACHE)
    assert running.stop() == 0
    gpu.wait_until_freed()


@pytest.mark.parametrize("rehearsal", [pytest.param("gpu", marks=ON_THE_GPU)], indirect=True)
def test_a_parked_vllm_holds_no_gpu_memory(gpu, machine, vllm_guard, tmp_path):
    park_with_no_gpu_memory_and_take_over(gpu, machine, vllm_guard, tmp_path)


@on_releases(RELEASES[-1], in_ci=())
@pytest.mark.parametrize("rehearsal", [pytest.param(CI_LAYOUT, marks=THOROUGH)], indirect=True)
def test_a_parked_vllm_rehearsed(real, gpu, machine, vllm_guard, tmp_path):
    park_with_no_gpu_memory_and_take_over(gpu, machine, vllm_guard, tmp_path)


@pytest.mark.parametrize("rehearsal", [CI_LAYOUT], indirect=True)
def test_preflight_lets_that_launch_start_on_a_shared_gpu(gpu, guard, standin, tmp_path):
    """vguard applies no GPU rule to vLLM on the CPU, so the rehearsal above cannot show this."""

    def complaints(model, *args):
        checked = guard.run("check", "--json", model, "--port", free_port(), *ARGS, *args, env=SETTINGS)
        return [found["rule"] for found in json.loads(checked.stdout)["findings"] if found["severity"] != "note"]

    set_environment(guard, gpu.machine.vllm_env)
    own_model = {"VGUARD_TEST_MODEL": str(write_tiny_model(tmp_path / "own"))}
    for version, env in [(RELEASES[0], {}), (RELEASES[-1], {}), (RELEASES[-1], own_model)]:
        standin.install(version)
        cuda = gpu.machine.cuda | {"vllm": str(standin.executable)}
        machine = replace(gpu.machine, cuda=cuda, vllm_env=gpu.machine.vllm_env | env)
        model, args = model_and_memory(gpu, machine, tmp_path / "model")
        assert complaints(model, *args) == []
    assert complaints(model, "--gpu-memory-utilization", 0.9) == ["gpu-busy"]
