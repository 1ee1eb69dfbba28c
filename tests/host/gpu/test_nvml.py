"""The real pynvml, on our own libnvidia-ml.so.1."""

import contextlib
import ctypes.util
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests import nvml as stub
from tests.nvml import GIB
from tests.nvml.launches import launch_with
from tests.support import is_running, wait_for
from vguard.core.gpu import Gpu, GpuProcess, Xid
from vguard.host.gpu.monitor import GpuMonitor
from vguard.host.gpu.nvml import read_gpus
from vguard.host.gpu.selection import GpusUnknown


def read(nvml, timeout=60, **env):
    return read_gpus(launch_with(env={**nvml.env, **env}), timeout)


def readers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "nvml_child" in " ".join(child.cmdline()) else []
    return found


@pytest.fixture
def start(nvml):
    monitors = []

    def start(options=None, timeout=60, **env):
        monitors.append(GpuMonitor(launch_with(options, {**nvml.env, **env}), interval=0.05, timeout=timeout))
        monitors[-1].start()
        wait_for(lambda: monitors[-1].gpus, "the first sample")
        return monitors[-1]

    yield start
    for monitor in monitors:
        monitor.stop()
    wait_for(lambda: not readers(), "the NVML reader to end")


def sample(monitor):
    now = time.monotonic()
    monitor.refresh()
    wait_for(lambda: monitor.sampled_at > now, "a new sample")
    return monitor.gpus


def test_every_figure(nvml):
    nvml.add(reserved=GIB, used=30 * GIB, utilization=97, temperature=71, ecc_errors=2, processes={7: GIB, 8: None})
    assert read(nvml) == (
        Gpu(
            index=0,
            uuid=nvml.uuid(0),
            name="NVIDIA H100 80GB HBM3",
            total=79 * GIB,
            used=30 * GIB,
            free=49 * GIB,
            utilization=97,
            temperature=71,
            capability=(9, 0),
            ecc_errors=2,
            processes=(GpuProcess(7, GIB), GpuProcess(8, None)),
        ),
    )


def test_indices_and_uuids_in_cudas_order(nvml):
    nvml.add(count=3)
    assert [gpu.index for gpu in read(nvml, CUDA_VISIBLE_DEVICES=f"2,{nvml.uuid(0)}")] == [2, 0]


def test_an_old_driver_without_the_second_memory_call(nvml):
    nvml.add(used=GIB)
    nvml.fail(stub.NO_SUCH_FUNCTION, "nvmlDeviceGetMemoryInfo_v2")
    assert read(nvml)[0].free == 79 * GIB


@pytest.mark.parametrize("missing", ["nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"])
def test_either_call_gives_the_temperature(nvml, missing):
    nvml.add(temperature=71)
    nvml.fail(stub.NO_SUCH_FUNCTION, missing)
    assert read(nvml)[0].temperature == 71


def test_not_supported_is_no_fault(nvml):
    nvml.add(total=None, utilization=None, temperature=None, ecc_errors=None, recovery_action=None, remap_pending=None)
    (gpu,) = read(nvml)
    assert (gpu.total, gpu.free, gpu.utilization, gpu.temperature, gpu.ecc_errors, gpu.fault) == (None,) * 6
    assert gpu.capability == (9, 0)


def test_a_gpu_that_a_cgroup_hides_is_not_counted(nvml):
    nvml.add(count=2)
    nvml.fail(stub.NO_PERMISSION, gpu=0)
    assert [gpu.index for gpu in read(nvml, CUDA_VISIBLE_DEVICES="0")] == [1]


def test_each_fault_belongs_to_its_own_gpu(nvml):
    nvml.add(count=7)
    nvml.fail(stub.LOST, gpu=1)
    nvml.fail(stub.UNKNOWN, gpu=2)
    nvml.fail(stub.RESET_REQUIRED, "nvmlDeviceGetUtilizationRates", gpu=3)
    nvml.set(4, recovery_action=1)
    nvml.set(5, recovery_action=2)
    nvml.set(6, remap_pending=1)
    assert [gpu.fault for gpu in read(nvml)] == [
        None,
        "the driver has lost it",
        "the driver cannot open it: Unknown Error",
        "it needs a reset",
        "it needs a reset",
        "the machine needs a reboot",
        None,
    ]


@pytest.mark.parametrize(
    ("how", "call", "reason"),
    [
        (stub.DRIVER_NOT_LOADED, "*", "no NVIDIA driver"),
        (stub.VERSION_MISMATCH, "*", "version mismatch"),
        (stub.UNKNOWN, "nvmlDeviceGetCount_v2", "Unknown Error"),
        (stub.CRASH, "nvmlDeviceGetUtilizationRates", "crashed"),
        (stub.HANG, "nvmlInitWithFlags", "does not answer"),
        (stub.HANG, "nvmlDeviceGetUtilizationRates", "does not answer"),
    ],
)
def test_a_sick_driver_gives_a_reason_and_leaves_no_process(nvml, how, call, reason):
    nvml.add()
    nvml.fail(how, call)
    with pytest.raises(GpusUnknown, match=reason):
        read(nvml, timeout=0.3 if how == stub.HANG else 60)
    wait_for(lambda: not readers(), "the NVML reader to end")


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has a driver")
def test_no_library():
    with pytest.raises(GpusUnknown, match="no NVIDIA driver"):
        read_gpus(launch_with(), 60)


def test_memory_of_a_preload_daemon_is_told_apart(nvml, tmp_path):
    script = tmp_path / "vllm"
    script.write_text(
        "import subprocess, sys\n"
        "child = subprocess.Popen([sys.executable, '-c', 'import sys; sys.stdin.read()'])\n"
        "print(child.pid, flush=True)\nchild.wait()\n"
    )
    with subprocess.Popen([sys.executable, script, "preload"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as daemon:
        nvml.add(used=23 * GIB, processes={int(daemon.stdout.readline()): 20 * GIB, os.getpid(): 2 * GIB, 2**30: GIB})
        assert read(nvml)[0].preloaded == 20 * GIB


def test_the_monitor_follows_only_the_gpus_in_use(nvml, start):
    nvml.add(count=4)
    monitor = start({"--tensor-parallel-size": 2}, CUDA_VISIBLE_DEVICES="3,1,0")
    nvml.fail(stub.HANG, gpu=0)
    nvml.set(1, used=5 * GIB)
    nvml.xid(0, 79)
    nvml.xid(1, 48)
    assert [(gpu.index, gpu.used) for gpu in sample(monitor)] == [(3, 0), (1, 5 * GIB)]
    assert wait_for(monitor.take_xids, "the Xid") == monitor.take_news() == (Xid(1, 48),)
    assert monitor.take_xids() == monitor.take_news() == ()


def test_a_mig_instance_has_its_own_memory_and_its_own_xids(nvml, start):
    nvml.add()
    nvml.add_mig(0)
    ours = nvml.add_mig(0, used=3 * GIB)
    nvml.fail(stub.NO_PERMISSION, "nvmlDeviceGetMemoryInfo_v2", gpu=0)
    monitor = start(CUDA_VISIBLE_DEVICES=nvml.uuid(ours))
    (gpu,) = monitor.gpus
    assert (gpu.uuid, gpu.free, gpu.utilization, gpu.temperature) == (nvml.uuid(ours), 7 * GIB, None, 35)
    nvml.xid(0, 94, instance=0)
    nvml.xid(0, 31, instance=1)
    assert wait_for(monitor.take_xids, "the Xid") == (Xid(0, 31),)


def test_a_gpu_is_lost_and_comes_back(nvml, start):
    nvml.add()
    monitor = start()
    nvml.fail(stub.LOST, gpu=0)
    assert [(gpu.uuid, gpu.fault) for gpu in sample(monitor)] == [(nvml.uuid(0), "the driver has lost it")]
    nvml.heal()
    assert sample(monitor)[0].fault is None


def test_other_recovery_actions_are_mentioned_and_stop_no_start(nvml, start):
    nvml.add(recovery_action=5)
    nvml.add(recovery_action=42)
    imex, unknown = start({"--tensor-parallel-size": 2}).readings
    assert (imex.gpu.fault, unknown.gpu.fault) == (None, None)
    assert "IMEX domain" in imex.caution
    assert "recovery action 42" in unknown.caution


def test_the_reader_lets_go_of_a_gpu_that_waits_for_its_reset(nvml, start):
    nvml.add(processes={7: GIB})
    monitor = start()
    (reader,) = readers()
    nvml.set(0, recovery_action=1)
    assert sample(monitor)[0].fault == sample(monitor)[0].fault == "it needs a reset"
    assert is_running(reader)  # Xids still count while vLLM is on the GPU
    nvml.set(0, processes={})
    wait_for(lambda: not is_running(reader), "the reader to end")
    assert monitor.gpus[0].fault == "it needs a reset"
    nvml.set(0, recovery_action=0)
    wait_for(lambda: monitor.gpus[0].fault is None, "the reset to be noticed")


def test_an_xid_that_the_engine_survived_is_not_blamed(nvml, start):
    nvml.add()
    monitor = start()
    nvml.xid(0, 94)
    wait_for(monitor.take_news, "the first Xid")
    monitor.mark_alive(survived_after=0)
    nvml.xid(0, 79)
    wait_for(monitor.take_news, "the second Xid")
    monitor.mark_alive(survived_after=3600)
    assert monitor.take_xids() == (Xid(0, 79),)


def test_a_blocked_call_hides_old_figures_but_not_xids(nvml, start):
    nvml.add()
    monitor = start(timeout=0.4)
    nvml.fail(stub.HANG, "nvmlDeviceGetUtilizationRates")
    wait_for(lambda: monitor.trouble == "NVML does not answer" and not monitor.gpus, "the block to be noticed")
    nvml.xid(0, 119)
    assert wait_for(monitor.take_xids, "the Xid") == (Xid(0, 119),)
    nvml.heal()
    wait_for(lambda: monitor.gpus and monitor.trouble is None, "figures again")


def test_a_crash_in_the_library_is_survived(nvml, start):
    nvml.add()
    monitor = start()
    nvml.fail(stub.CRASH)
    wait_for(lambda: monitor.trouble == "the NVML reader crashed", "the crash")
    nvml.heal()
    wait_for(lambda: monitor.gpus, "figures again")


def test_a_blocked_reader_ends_when_its_parent_is_killed(nvml):
    nvml.fail(stub.HANG)
    code = "import os, vguard.host.gpu.nvml as n; reader = n.Nvml(os.environ); print(flush=True); reader.devices(600)"
    with subprocess.Popen([sys.executable, "-c", code], env={**os.environ, **nvml.env}, stdout=subprocess.PIPE) as top:
        top.stdout.readline()
        (reader,) = psutil.Process(top.pid).children()
        wait_for(lambda: any("libnvidia-ml" in area.path for area in reader.memory_maps()), "the library to load")
        top.kill()
    wait_for(lambda: not is_running(reader), "the reader to end")
