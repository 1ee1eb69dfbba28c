import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.nvml.launches import launch_with
from vguard.host.gpu.selection import GpuDevice, GpusUnknown, used_gpus, visible_devices

FOUR = [GpuDevice(n, n, f"GPU-{uuid}", "H100", (9, 0), 80) for n, uuid in enumerate(["aa11", "aa22", "bb33", "cc44"])]
MIXED = [GpuDevice(0, 0, "GPU-aa", "T400", (7, 5), 4), GpuDevice(1, 1, "GPU-bb", "H100", (9, 0), 80)]
SPLIT = [GpuDevice(0, 0, "GPU-aa"), GpuDevice(1, 0, "MIG-a0", is_mig=True), GpuDevice(2, 0, "MIG-a1", is_mig=True)]


def visible(listed, devices=FOUR, options=None, **env):
    env = env if listed is None else {**env, "CUDA_VISIBLE_DEVICES": listed}
    return [device.position for device in visible_devices(launch_with(options, env), devices)]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("3,1", [3, 1]),
        (" 2, 0,", [2, 0]),
        ("0,9,1", [0]),
        ("0,-1,1", [0]),
        ("GPU-cc44,GPU-aa11", [3, 0]),
        ("GPU-b", [2]),
        ("GPU-BB33", [2]),
        ("GPU-cc,GPU-aa,GPU-bb", [3]),
        ("GPU-ff", []),
    ],
)
def test_cuda_visible_devices(listed, expected):
    assert visible(listed) == expected


def test_mig_instances():
    assert visible("MIG-a1", SPLIT) == [2]
    assert visible(None, SPLIT) == visible("0", SPLIT) == [1]


@pytest.mark.parametrize("listed", ["0,0", "MIG-GPU-aa11/1/0"])
def test_what_cannot_be_matched_is_unknown_and_not_empty(listed):
    with pytest.raises(GpusUnknown):
        visible(listed)


def test_a_uuid_finds_the_gpu_that_is_too_broken_to_give_its_own():
    assert visible("GPU-aa22", [FOUR[0], GpuDevice(1, 1, "")]) == [1]


def test_numbers_of_mixed_gpus_are_trusted_only_in_bus_order():
    with pytest.raises(GpusUnknown, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        visible("0", MIXED)
    assert visible("0", MIXED, CUDA_DEVICE_ORDER="PCI_BUS_ID") == [0]
    assert visible("GPU-bb", MIXED) == [1]
    assert visible(None, MIXED, {"--tensor-parallel-size": 2}) == [0, 1]


@given(st.text("0123456789,-+ GPUMIabc\u0663"))
def test_any_list_gives_distinct_devices_or_a_reason(listed):
    try:
        found = visible(listed)
    except GpusUnknown as error:
        assert str(error)
    else:
        assert len(found) == len(set(found))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0]),
        ({"--tensor-parallel-size": 2}, [0, 1]),
        ({"--tensor-parallel-size": 2, "--data-parallel-size": 2}, [0, 1, 2, 3]),
        ({"--tensor-parallel-size": 2, "--device-ids": [3, 1]}, [3, 1]),
        ({"--device-ids": "2"}, [2]),
        ({"--device-ids": ["GPU-cc44"]}, [3]),
        ({"--device-ids": [7]}, []),
        ({"--tensor-parallel-size": 2, "--distributed-executor-backend": "ray"}, []),
        ({"--tensor-parallel-size": 8, "--distributed-executor-backend": "ray"}, [0, 1, 2, 3]),
    ],
)
def test_used_gpus(options, expected):
    assert [device.index for device in used_gpus(launch_with(options), FOUR)] == expected


def test_hidden_arguments_say_nothing_of_the_gpus_used():
    assert used_gpus(launch_with(opaque=True), FOUR) == ()
