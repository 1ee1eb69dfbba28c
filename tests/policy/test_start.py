import pytest

from vguard.core.samples import ProcessIo
from vguard.policy.start import StartJudge

MIB = 2**20
TOP = (1, 0.0)


def run(traffic, log=lambda t: 0, milestones=lambda t: 0, timeout=3600, until=10000):
    """When the start is called stuck, given its counters as functions of the time."""
    judge = StartJudge(timeout, 0)
    for t in range(2, until, 2):
        judge.saw_traffic(t, traffic(t), log(t))
        judge.saw_log(t, "loading weights", milestones(t))
        if reason := judge.stuck(t):
            assert "while loading weights" in reason
            assert judge.stuck(t + 1) is None
            return t
    return None


@pytest.mark.parametrize(
    "traffic",
    [
        lambda t: {TOP: ProcessIo(read=2000 * t)},
        lambda t: {TOP: ProcessIo(written=2000 * t)},
        lambda t: {TOP: ProcessIo(written=t // 600 * 10 * MIB)},
        lambda t: {TOP: ProcessIo(resident=t * MIB)},
        lambda t: {TOP: ProcessIo(), (t, t): ProcessIo(read=MIB)},
    ],
    ids=["reads", "downloads", "downloads in bursts", "streams into memory", "runs one compiler after another"],
)
def test_a_start_that_moves_data_is_never_stuck(traffic):
    assert run(traffic) is None


def test_nor_one_that_passes_milestones():
    assert run(lambda t: {}, milestones=lambda t: t // 3500) is None


@pytest.mark.parametrize(
    ("traffic", "log"),
    [
        (lambda t: {TOP: ProcessIo(read=900 * MIB, resident=900 * MIB)}, lambda t: 0),
        (lambda t: {TOP: ProcessIo(read=80 * t, written=80 * t)}, lambda t: 0),
        (lambda t: {TOP: ProcessIo(written=50000 * t)}, lambda t: 50000 * t),
        (lambda t: {TOP: ProcessIo(written=50000 * t)}, lambda t: 50000 * t + t % 4 * 20000),
        (lambda t: {TOP: ProcessIo(resident=t % 4 * 100 * MIB)}, lambda t: 0),
    ],
    ids=["silent", "wakes its threads", "only logs", "logs between two counts", "memory comes and goes"],
)
def test_a_start_that_only_waits(traffic, log):
    assert 3600 <= run(traffic, log) <= 3610
    assert run(traffic, log, timeout=0) is None


def test_stages_and_the_time_in_them():
    judge = StartJudge(3600, 100)
    stages = {112: "downloading", 400: "compiling"}
    stage, lines = None, []
    for t in range(100, 470):
        stage = stages.get(t, stage)
        lines.append(judge.saw_log(t, stage, min(t, 240)))
    assert list(filter(None, lines)) == [
        "starting: downloading (after 12 s)",
        "starting: still downloading after 60 s",
        "starting: still downloading after 2 min",
        "starting: still downloading after 4 min, with no sign of progress for 112 s",
        "starting: compiling (downloading took 4 min)",
        "starting: still compiling after 60 s, with no sign of progress for 60 s",
    ]
