"""What the tests do on a machine that cannot run them, and their calls held against real PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import nvml as stub
from tests.gpu.machine import NoGpu, find_machine
from tests.gpu.rehearsal import Layout, Rehearsal
from tests.nvml import GIB
from tests.support import ROOT


@pytest.fixture
def crowded(tmp_path, nvml):
    made = Rehearsal(tmp_path / "torch", nvml, Layout(others=76 * GIB))
    yield made
    made.close()


def test_without_a_gpu_the_command_says_so_and_fails(nvml):
    nvml.fail(stub.DRIVER_NOT_LOADED)
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "CUDA_"))}
    command = [sys.executable, "-m", "tests.gpu", "-p", "no:cacheprovider"]
    done = subprocess.run(command, env=env | nvml.env, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs an NVIDIA GPU: no NVIDIA driver was found" in done.stdout
    assert "Nothing was tested on a GPU" in done.stderr


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({}, r"GPU 1 has 2\.1.* free.*choose another"),
        ({"CUDA_VISIBLE_DEVICES": ""}, "hides every GPU"),
        ({"VGUARD_TEST_PYTHON": "/gone/python"}, "(?s)needs PyTorch with CUDA.*/gone/python: .*No such file"),
        ({"CUDA_VISIBLE_DEVICES": "7"}, "(?s)needs PyTorch with CUDA.*AcceleratorError: CUDA error"),
    ],
)
def test_what_is_missing_is_named(crowded, env, reason):
    with pytest.raises(NoGpu, match=reason):
        find_machine(crowded.environ | env)


@pytest.mark.real
def test_real_pytorch_takes_every_call(real, tmp_path):
    script = Path(__file__).with_name("rehearsal") / "on_cpu_torch.py"
    done = subprocess.run([real.python, script, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
