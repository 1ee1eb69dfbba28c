"""GPUs that must not hold up a restart."""

import os
import signal

import pytest

from tests.nvml import GIB


@pytest.mark.parametrize(("version", "options"), [("0.35.0", ("--skip-check", "all")), ("0.30.0+cpu", ())])
def test_no_restart_waits_for_a_gpu_that_is_skipped_or_not_vllms(guard, standin, nvml, version, options):
    standin.install(version)
    nvml.add()
    running = guard.serve(options=options, env=nvml.env)
    running.wait_until_serving()
    nvml.set(0, used=79 * GIB)
    if options:
        running.wait_until(lambda: any(gpu["used"] for gpu in running.status()["gpus"]), "the memory to be seen")
    os.kill(standin.starts[0]["children"][0], signal.SIGKILL)
    running.wait_until_serving(2)
    assert not running.said("waiting for GPU")
