"""GPU faults on the NVML stub, through `vguard serve`."""

import os
import signal

from tests import nvml as stub
from tests.nvml import GIB


def serve(guard, nvml, *args, **more):
    running = guard.serve(*args, env=nvml.env, **more)
    running.wait_until_serving()
    running.wait_until(lambda: running.status()["gpus"], "a sample of the GPUs")
    return running


def kill_engine(standin):
    os.kill(standin.starts[-1]["children"][0], signal.SIGKILL)


def test_warnings_restart_nothing(guard, standin, nvml):
    nvml.add(count=3)
    running = serve(guard, nvml, "-tp", "2")
    nvml.set(2, temperature=99)
    nvml.set(1, temperature=88)
    running.wait_for_line("GPU 1 is hot")
    nvml.set(0, used=5 * GIB, processes={2**30: 5 * GIB}, ecc_errors=1)
    nvml.set(1, used=60 * GIB, remap_pending=1)
    nvml.xid(1, 31)
    for text in (
        "GPU 0 has a neighbour",
        "(ECC) errors: 0 -> 1",
        "crept up by 60",
        "remapped",
        "GPU 1 reported Xid 31",
    ):
        running.wait_for_line(text)
    assert not running.said("GPU 2")
    assert len(standin.starts) == 1


def test_a_hardware_xid_is_the_cause_and_gets_one_retry(guard, standin, nvml):
    nvml.add()
    running = serve(guard, nvml)
    for attempt in (1, 2):
        running.wait_until_serving(attempt)
        nvml.xid(0, 48)
        kill_engine(standin)
        running.wait_for_line("cause: gpu_hardware", attempt)
    assert running.wait() == 75


def test_a_lost_gpu_is_not_started_on(guard, standin, nvml):
    nvml.add()
    running = serve(guard, nvml)
    nvml.fail(stub.LOST, gpu=0)
    kill_engine(standin)
    assert running.wait() == 75
    assert running.said("cause: gpu_hardware")
    assert len(standin.starts) == 1


def test_a_restart_waits_until_the_memory_is_free(guard, standin, nvml):
    nvml.add()
    running = serve(guard, nvml)
    nvml.set(0, used=72 * GIB)
    running.wait_until(lambda: running.status()["gpus"][0]["used"], "the memory to be seen")
    kill_engine(standin)
    running.wait_for_line("waiting for GPU 0")
    assert len(standin.starts) == 1
    nvml.set(0, used=0)
    running.wait_until_serving(2)


def test_a_blocked_driver_holds_up_neither_a_restart_nor_a_stop(guard, standin, nvml):
    nvml.add()
    running = serve(guard, nvml)
    nvml.fail(stub.HANG)
    kill_engine(standin)
    running.wait_until_serving(2)
    assert running.complete().status_code == 200
    assert running.stop() == 0


def test_no_driver_is_one_line(guard, standin, nvml):
    nvml.fail(stub.DRIVER_NOT_LOADED)
    running = guard.serve(env=nvml.env)
    running.wait_for_line("no NVIDIA driver")
    kill_engine(standin)
    running.wait_until_serving(2)
    assert running.stop() == 0
    assert len(running.said("NVIDIA driver")) == 1
