"""Shows by NVML that a parked start holds no GPU memory."""

import contextlib
import os
import signal

import psutil
import pytest

from tests.support import is_running, wait_for
from tests.support.next_start import priority, status_of

LESS_THAN_A_CONTEXT = 128 * 2**20


def is_prepared(process):
    return priority(process.pid)[1] == 1000


def leave_the_parked_start_alone_on_the_gpu(gpu, running, timeout):
    """Kills the start that serves while vguard is paused. Whatever then stays on the GPU is the parked one's."""
    if not gpu.shows_memory:
        pytest.skip("NVML has no figures for this GPU's memory")
    running.wait_until(lambda: running.said("standby ready") or running.said("no standby"), "the standby", timeout)
    assert running.said("no standby") == []
    top, parked = psutil.Process(status_of(running)["vllm_pid"]), list(filter(is_prepared, running.tree()))
    assert len(parked) >= 2
    assert gpu.held() > LESS_THAN_A_CONTEXT
    os.kill(running.pid, signal.SIGSTOP)
    try:
        for process in [top, *top.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: gpu.held() < LESS_THAN_A_CONTEXT, "NVML to show that the parked start holds nothing")
        assert all(map(is_running, parked))
    finally:
        os.kill(running.pid, signal.SIGCONT)
    running.wait_until_serving(2, timeout)
    wait_for(lambda: status_of(running)["vllm_pid"] in [process.pid for process in parked], "the standby to serve")
