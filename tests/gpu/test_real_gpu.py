"""What the NVML stub cannot prove. `nvidia-smi` and the CUDA driver are the references."""

import shutil
import subprocess
import sys

import pytest

from tests.nvml.launches import launch_with
from tests.support import wait_for
from vguard.host.gpu.monitor import GpuMonitor
from vguard.host.gpu.nvml import read_gpus

pytestmark = pytest.mark.gpu

MIB = 2**20

# Holds 1 GiB on CUDA's first device until its input ends.
HOLDER = """
import ctypes, sys
cuda, device, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDeviceGet(ctypes.byref(device), 0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(2**30)) == 0
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def listed():
    """Uuid, name and MiB of each whole GPU."""
    smi = shutil.which("nvidia-smi") or pytest.skip("needs an NVIDIA GPU")
    query = [smi, "--query-gpu=uuid,name,memory.total,mig.mode.current", "--format=csv,noheader,nounits"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=120)
    rows = [line.split(", ") for line in done.stdout.splitlines()] if done.returncode == 0 else []
    found = [(uuid, name, int(total)) for uuid, name, total, mig in rows if mig != "Enabled" and total.isdigit()]
    return found or pytest.skip("needs an NVIDIA GPU with memory of its own, outside MIG mode")


def test_the_figures_agree_with_nvidia_smi(listed):
    gpus = read_gpus(launch_with(env={"CUDA_VISIBLE_DEVICES": ",".join(row[0] for row in listed)}), 120)
    assert [(gpu.uuid, gpu.name, gpu.fault) for gpu in gpus] == [(uuid, name, None) for uuid, name, _ in listed]
    for gpu, (_, _, total) in zip(gpus, listed, strict=True):
        assert 0.9 * total <= gpu.total / MIB <= total + 1
        assert 0 <= gpu.utilization <= 100
        assert 0 < gpu.temperature < 110
        assert gpu.capability >= (5, 0)


def test_the_monitor_sees_memory_taken_and_freed(listed):
    env = {"CUDA_VISIBLE_DEVICES": listed[0][0]}
    monitor = GpuMonitor(launch_with(env=env), interval=0.2)
    monitor.start()
    try:
        before = wait_for(lambda: monitor.gpus, "a sample")[0].used
        command = ["env", f"CUDA_VISIBLE_DEVICES={listed[0][0]}", sys.executable, "-c", HOLDER]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline() == b"holding\n"
            wait_for(lambda: monitor.gpus[0].used >= before + 1024 * MIB, "the memory to be taken")
        wait_for(lambda: monitor.gpus[0].used < before + 512 * MIB, "the memory to be freed")
        assert (monitor.trouble, monitor.take_xids()) == (None, ())
    finally:
        monitor.stop()
