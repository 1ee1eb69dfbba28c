import pytest

from vguard.core.gpu import Gpu, GpuProcess, Xid
from vguard.core.samples import GpuReading
from vguard.policy.gpu import GpuWarnings

GIB = 2**30
VLLM, OTHER = 10, 99


def reading(own=72, other=0, listed=True, slows_at=None, caution=None, **figures):
    sizes = {VLLM: int(own * GIB), OTHER: int(other * GIB)}
    processes = tuple(GpuProcess(pid, used) for pid, used in sizes.items() if used and listed)
    used = sum(sizes.values())
    return GpuReading(
        Gpu(3, "u", "H100", 80 * GIB, used, 80 * GIB - used, processes=processes, **figures), slows_at, caution
    )


def warnings(*readings, tree=(VLLM,), apart=2, **kind):
    judge = GpuWarnings(**kind)
    return [line for n, one in enumerate(readings) for line in judge.of_readings(n * apart, [one], tree)]


@pytest.mark.parametrize(
    "readings",
    [
        [reading(79.8)] * 5,
        [reading(72), reading(73.5), reading(73.6), reading(73.6)],
        [reading(72), reading(2), reading(40), reading(72)],
        [reading(60, 15)] * 3,
        [reading(40), reading(40, 30, preloaded=30 * GIB)],
        [reading(ecc_errors=7)] * 3,
        [GpuReading(Gpu(0, "u", "GB10"))] * 3,
    ],
    ids=["full", "warms up", "sleeps and wakes", "old neighbour", "preload daemon", "old errors", "no figures"],
)
def test_healthy_gpus(readings):
    assert warnings(*readings) == []


@pytest.mark.parametrize("tree", [(VLLM,), (1,)], ids=["own pids", "the host's pids"])
def test_a_neighbour_arrives_and_grows(tree):
    first, second = warnings(reading(), reading(other=2), reading(other=2.1), reading(other=6), tree=tree)
    assert first.startswith("GPU 3 has a neighbour: other processes hold 2.0 GiB")
    assert "pid 99), which leaves 6.0 GiB" in first
    assert "6.0 GiB of its memory" in second


def test_a_neighbour_that_comes_and_goes_is_not_announced_each_time():
    assert len(warnings(*[reading(), reading(other=2)] * 20)) == 1
    assert len(warnings(*[reading(), reading(other=2)] * 3, apart=600)) == 3


def test_a_neighbour_that_nvml_does_not_list():
    (line,) = warnings(reading(listed=False), reading(other=7, listed=False))
    assert "1.0 GiB of memory left: its use has crept up by 7.0 GiB" in line


@pytest.mark.parametrize("uses", [(74, 79.4), (74, 75, 76, 77, 78, 79.4)], ids=["one jump", "steps"])
def test_an_extensible_cache_leaves_room_that_is_meant_to_be_taken(uses):
    assert warnings(*map(reading, uses))
    assert warnings(*map(reading, uses), extensible_cache=True) == []
    assert len(warnings(*map(reading, (*uses, 79.9)), extensible_cache=True)) == 1
    assert warnings(*(reading(use - 30) for use in (74, 75, 76, 77, 78)), extensible_cache=True)


def test_a_slow_leak():
    first, second = warnings(*[reading(72 + n / 1000) for n in range(2000)], apart=60)
    assert "crept up by 8" in first
    assert "13 h" in first
    assert "crept up" in second


def test_heat_is_announced_once_until_it_has_cooled():
    heats = [70, 87, 90, 86, 88, 70, 89]
    lines = warnings(*[reading(temperature=heat, slows_at=89) for heat in heats])
    assert [line.split()[7] for line in lines] == ["87", "89"]
    assert len(warnings(reading(temperature=87), reading(temperature=95))) == 1


def test_ecc_errors_that_rise():
    lines = warnings(*[reading(ecc_errors=count) for count in (2, None, 3, 4, 5)], apart=300)
    assert [line.rpartition(": ")[2] for line in lines] == ["2 -> 3", "3 -> 5"]


def test_faults_and_cautions_are_announced_once():
    worn, lost = reading(caution="is worn"), GpuReading(Gpu(3, "u", "H100", fault="the driver has lost it"))
    assert warnings(worn, worn, lost, lost, worn, apart=1000) == [
        "GPU 3 is worn",
        "GPU 3 cannot be used: the driver has lost it",
    ]


def test_xids():
    judge = GpuWarnings()
    soft, hard = judge.of_xids(0, [Xid(0, 31), Xid(1, 79), Xid(0, 31)])
    assert "Xid 31;" in soft
    assert "GPU 1 reported Xid 79, a hardware fault" in hard
    assert judge.of_xids(10, [Xid(0, 31)]) == []
