from types import SimpleNamespace

import pytest

from vguard.core.gpu import Gpu
from vguard.supervisor.host_record import HostRecorder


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
    recorder = HostRecorder(SimpleNamespace(gpus=using(alive)))
    recorder.began_with(using(before))
    assert (recorder.unreleased(after) is not None) == waits
