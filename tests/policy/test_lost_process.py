import pytest

from vguard.core.samples import EngineSample, ProbeAnswer, ProbeOutcome
from vguard.launch.read import read_serve
from vguard.policy.lost_process import LossVerdict, is_likely_a_helper, judge_loss, may_lose_engines
from vguard.releases.known import NEWEST

SERVED, ASLEEP = ProbeAnswer(ProbeOutcome.SERVED), ProbeAnswer(ProbeOutcome.ASLEEP)
FAILED, REFUSED = ProbeAnswer(ProbeOutcome.FAILED, "500"), ProbeAnswer(ProbeOutcome.REFUSED, "401")
WAITS = None


def counters(*tokens, requests=0):
    return {str(rank): EngineSample((count,), count, requests, False) for rank, count in enumerate(tokens)}


@pytest.mark.parametrize(
    ("answers", "before", "after", "verdict"),
    [
        ([WAITS], counters(5), counters(5), LossVerdict.DEAD),
        ([FAILED], counters(5), counters(5), LossVerdict.DEAD),
        ([WAITS], {}, {}, LossVerdict.DEAD),
        ([SERVED, WAITS], counters(5, 5), counters(9, 5), LossVerdict.DEAD),
        ([REFUSED], counters(5, requests=2), counters(5, requests=2), LossVerdict.DEAD),
        ([SERVED], counters(5), counters(5), LossVerdict.SURVIVED),
        ([ASLEEP], counters(5), counters(5), LossVerdict.ASLEEP),
        ([FAILED], counters(5), counters(9), LossVerdict.SURVIVED),
        ([WAITS], counters(5), counters(9), LossVerdict.STILL_MOVING),
        ([REFUSED], counters(5), counters(5), LossVerdict.UNKNOWN),
        ([REFUSED], {}, {}, LossVerdict.UNKNOWN),
    ],
)
def test_a_loss_is_a_death_only_once_confirmed(answers, before, after, verdict):
    assert judge_loss(answers, before, after) is verdict


@pytest.mark.parametrize(
    ("status", "others", "is_helper"), [(0, 0, True), (None, 1, True), (None, 0, False), (-9, 1, False)]
)
def test_a_process_that_was_only_guessed_to_be_an_engine(status, others, is_helper):
    assert is_likely_a_helper(status, others) == is_helper


@pytest.mark.parametrize(
    ("flag", "may"), [("--enable-fault-tolerance", True), ("--enable-elastic-ep", True), ("-ep", False)]
)
def test_launches_that_are_built_to_outlive_an_engine(flag, may):
    assert may_lose_engines(read_serve("vllm", ["m", "-dp", "2", flag], {}, NEWEST)) == may
