import asyncio
from dataclasses import replace

import pytest

from vguard.core.failure import HostEvidence
from vguard.core.gpu import Gpu, GpuProcess, Xid
from vguard.supervisor.host_record import HostRecorder


class Monitor:
    trouble = "it takes no samples"

    def __init__(self, gpus=(), xids=()):
        self.gpus, self.xids, self.sampled_at = gpus, list(xids), 0

    def refresh(self):
        pass

    def take_xids(self):
        taken, self.xids = tuple(self.xids), []
        return taken


def using(gib, preloaded=0):
    return (Gpu(0, "GPU-a", "H100", total=80 * 2**30, used=gib * 2**30, preloaded=preloaded * 2**30),)


@pytest.mark.parametrize(
    ("before", "alive", "after", "waits"),
    [
        (0, 72, using(72), True),
        (0, 72, using(0), False),
        (0, 72, using(36), False),  # a neighbour came while it ran
        (40, 40, using(40), False),  # it never took any
        (0, 30, using(30, preloaded=30), False),
    ],
)
def test_a_restart_waits_only_for_memory_that_the_last_start_still_holds(before, alive, after, waits):
    recorder = HostRecorder(Monitor(using(alive)))
    recorder.began_with(using(before))
    assert (recorder.unreleased(after) is not None) == waits


@pytest.mark.parametrize(
    ("holders", "waits"),
    [
        ({2: 20}, False),
        ({1: 16, 2: 20}, True),
        ({2: 4}, True),  # NVML no longer lists the engine, but its memory is still taken
    ],
)
def test_the_memory_of_a_process_that_came_after_the_last_sample_is_not_waited_for(holders, waits):
    def held(gib, by):
        return (replace(using(gib)[0], processes=tuple(GpuProcess(pid, each * 2**30) for pid, each in by.items())),)

    recorder = HostRecorder(Monitor(held(16, {1: 16})))
    recorder.began_with(using(0))
    assert (recorder.unreleased(held(max(20, sum(holders.values())), holders)) is not None) == waits


def test_xids_that_vguards_own_kill_may_have_raised_are_no_evidence():
    monitor = Monitor(xids=[Xid(0, 13)])  # of the start before
    recorder = HostRecorder(monitor)
    monitor.xids.append(Xid(0, 31))
    asyncio.run(recorder.before_kill())
    monitor.xids += [Xid(1, 43), Xid(1, 79)]
    assert asyncio.run(recorder.complete(HostEvidence("serving"))).xids == (Xid(0, 31), Xid(1, 79))
