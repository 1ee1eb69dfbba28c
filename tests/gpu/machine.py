"""Finds a Python with PyTorch and the one GPU to test on, and follows what the tests hold of its memory."""

import json
import os
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from tests.nvml import GIB
from tests.nvml.launches import launch_with
from tests.support import wait_for
from vguard.core.text import size
from vguard.host.gpu.monitor import GpuMonitor
from vguard.host.gpu.nvml import Nvml, read_gpus
from vguard.host.gpu.selection import GpusUnknown
from vguard.launch.install import inspect_install

CUDA_USER = str(Path(__file__).with_name("cuda_user.py"))
NEEDED = 4 * GIB
DRIVER_TIMEOUT = 60  # without persistence mode, the driver can take many seconds to wake a GPU

# With expandable segments, a request that is too large fills the GPU before it fails.
_LEFT_OUT = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING", "VLLM_TARGET_DEVICE")


class NoGpu(Exception):
    """The message says what is missing."""


@dataclass(frozen=True)
class Machine:
    python: str
    cuda: dict  # what `cuda_user.py describe` printed
    env: dict  # for a process that uses the GPU: all of its variables
    vllm_env: dict  # the same, but with the GPU named as the user named it: older releases take no UUID

    @property
    def cuda_user(self):
        return [self.python, CUDA_USER]


def find_machine(environ):
    """The GPU is the first that CUDA would give a program with these variables."""
    chosen = environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if not chosen or chosen.startswith("-"):
        raise NoGpu("CUDA_VISIBLE_DEVICES hides every GPU")
    env = {name: value for name, value in environ.items() if name not in _LEFT_OUT} | {"CUDA_VISIBLE_DEVICES": chosen}
    _need_driver(env)
    python, cuda = find_python(env)
    if cuda["free"] < NEEDED:
        raise NoGpu(
            f"GPU {chosen} has {size(cuda['free'])} free, of the {size(NEEDED)} that the tests need; "
            "choose another with CUDA_VISIBLE_DEVICES"
        )
    # Among GPUs of different kinds, only CUDA knows which one a number means.
    reason = "NVML does not list it"
    for name in [chosen, *([f"GPU-{cuda['uuid']}"] if cuda["uuid"] else [])]:
        named = env | {"CUDA_VISIBLE_DEVICES": name}
        try:
            if read_gpus(launch_with(env=named), DRIVER_TIMEOUT):
                return Machine(python, cuda, named, env)
        except GpusUnknown as error:
            reason = error
    raise NoGpu(f"PyTorch can use GPU {chosen}, but vguard cannot see the GPUs: {reason}")


def _need_driver(env):
    nvml = Nvml(env)
    try:
        if not nvml.devices(DRIVER_TIMEOUT):
            raise GpusUnknown("the driver lists none")
    except GpusUnknown as reason:
        raise NoGpu(f"needs an NVIDIA GPU: {reason}") from None
    finally:
        nvml.close()


def find_python(env):
    """The first Python in which CUDA works, and what it says of the GPU."""
    refusals = []
    for python in _pythons(env):
        try:
            done = subprocess.run([python, CUDA_USER, "describe"], env=env, capture_output=True, text=True, timeout=120)
        except (OSError, subprocess.TimeoutExpired) as error:
            refusals.append(f"{python}: {error}")
            continue
        if described := [line for line in done.stdout.splitlines() if line.startswith('{"torch"')]:
            return python, json.loads(described[-1])
        # CUDA's errors go on with advice, so the last line is not the error.
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        refusals.append(f"{python}: {next((line for line in reversed(lines) if 'Error: ' in line), lines[-1])}")
    tried = "".join(f"\n  {refusal}" for refusal in refusals)
    raise NoGpu(f"needs PyTorch with CUDA: set VGUARD_TEST_PYTHON to the full path of a Python that has it{tried}")


def _pythons(env):
    path = env.get("PATH", os.defpath)
    if named := env.get("VGUARD_TEST_PYTHON"):
        return [os.path.abspath(shutil.which(named, path=path) or named)]
    of_vllm = inspect_install(["vllm"], env).python
    on_path = [shutil.which("python3", path=folder) for folder in path.split(os.pathsep) if folder]
    return list(dict.fromkeys(os.path.abspath(python) for python in (of_vllm, *on_path) if python))


def set_environment(guard, env):
    """Gives vguard these variables in place of the test's. Its own settings stay the test's."""
    settings = {name: value for name, value in guard.env.items() if name.startswith("VGUARD_")}
    guard.env = {name: value for name, value in env.items() if not name.startswith("VGUARD_")} | settings
    guard.env.pop("PYTHONDONTWRITEBYTECODE", None)


class WatchedGpu:
    """The GPU during one test, as vguard's own monitor reads it."""

    def __init__(self, machine):
        self.machine = machine
        self.monitor = GpuMonitor(launch_with(env=machine.env), interval=0.2, timeout=DRIVER_TIMEOUT)
        self.monitor.start()
        self.before = self.read()

    def read(self):
        asked = time.monotonic()
        self.monitor.refresh()
        wait_for(lambda: self.monitor.sampled_at > asked or self.monitor.trouble, "a reading", 2 * DRIVER_TIMEOUT)
        assert self.monitor.trouble is None
        return self.monitor.gpus[0]

    @property
    def shows_memory(self):
        """It does not where the GPU shares the host's memory."""
        return self.before.used is not None

    def newcomers(self):
        """Bytes by pid, of the processes that came during the test. In a container the pids may be the host's."""
        known = {process.pid for process in self.before.processes}
        return {each.pid: each.used for each in self.read().processes if each.used and each.pid not in known}

    def held(self):
        """The bytes that the test's processes hold. Others may take and free memory meanwhile, if NVML lists them."""
        if any(process.used for process in self.before.processes):
            return sum(self.newcomers().values())
        return self.read().used - self.before.used

    def wait_until_held(self, amount):
        if self.shows_memory:
            wait_for(lambda: self.held() >= 0.9 * amount, f"NVML to show that {size(amount)} is taken")

    def wait_until_freed(self):
        if self.shows_memory:
            wait_for(lambda: self.held() < GIB / 2, "NVML to show that the memory is free")

    def share_for(self, amount):
        """The --gpu-memory-utilization that stands for that many bytes."""
        return f"{amount / self.machine.cuda['total']:.4f}"
