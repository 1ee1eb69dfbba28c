"""Another program on the GPU."""

import contextlib
import subprocess

import psutil
import pytest


@contextlib.contextmanager
def neighbour(gpu, amount):
    """A process that holds that many bytes."""
    command = [*gpu.machine.cuda_user, "hold", str(amount)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=gpu.machine.env, text=True, **pipes) as process:
        try:
            _wait_until_holding(process)
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def _wait_until_holding(process):
    output = ""
    for line in process.stdout:
        if line == "holding\n":
            return
        output += line
    if "busy or unavailable" in output:
        pytest.skip("the GPU's compute mode allows only one process")
    pytest.fail(f"the neighbour got no memory:\n{output}")
