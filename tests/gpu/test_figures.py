"""NVML's figures as vguard reads them. CUDA and `nvidia-smi` are the references."""

import shutil
import subprocess

import pytest

from tests.gpu.neighbour import neighbour
from tests.nvml import GIB


def test_the_figures_agree_with_cuda_and_follow_memory_taken_and_freed(gpu):
    seen, cuda = gpu.before, gpu.machine.cuda
    assert (seen.fault, list(seen.capability)) == (None, cuda["capability"])
    if cuda["uuid"] and not seen.uuid.startswith("MIG-"):  # for an instance, CUDA may give the whole GPU's
        assert seen.uuid == f"GPU-{cuda['uuid']}"
    assert seen.utilization is None or 0 <= seen.utilization <= 100
    assert seen.temperature is None or 0 < seen.temperature < 110
    if not gpu.shows_memory:
        pytest.skip("NVML has no figures for this GPU's memory")

    # Older drivers do not tell what they reserve.
    assert seen.total == pytest.approx(cuda["total"], rel=0.05)
    with neighbour(gpu, GIB):
        gpu.wait_until_held(GIB)
    gpu.wait_until_freed()


def test_the_figures_agree_with_nvidia_smi(gpu):
    seen, env = gpu.before, gpu.machine.env
    if seen.uuid.startswith("MIG-"):
        pytest.skip("nvidia-smi's query lists only whole GPUs")
    smi = shutil.which("nvidia-smi", path=env.get("PATH")) or pytest.skip("needs nvidia-smi")
    query = [smi, f"--id={seen.uuid}", "--query-gpu=uuid,name,memory.total", "--format=csv,noheader,nounits"]
    row = subprocess.run(query, env=env, capture_output=True, text=True, timeout=120, check=True).stdout
    uuid, name, mib = map(str.strip, row.split(","))
    assert (seen.uuid, seen.name, gpu.shows_memory) == (uuid, name, mib.isdigit())
    if gpu.shows_memory:
        assert 0.8 * int(mib) <= seen.total / 2**20 <= int(mib) + 1  # nvidia-smi counts the driver's reserve too
