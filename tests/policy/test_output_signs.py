import pytest

from vguard.core.samples import EngineSample
from vguard.policy.output_signs import AcceptanceJudge, CorruptedRequestsJudge


def test_corrupted_requests_warn_until_ten_minutes_after_the_last():
    judge = CorruptedRequestsJudge()
    counts = {0: 0, 5: 2, 10: 2, 400: 3, 999: 3, 1000: 3}
    seen = [(judge.saw(now, EngineSample((), corrupted=count)), bool(judge.warning)) for now, count in counts.items()]
    assert seen == [(False, False), (True, True), (False, True), (True, True), (False, True), (False, False)]


def acceptance(*phases):
    """Each phase is a count of readings of 100 draft tokens, and how many of those are accepted."""
    judge, drafted, accepted, news = AcceptanceJudge(), 0, 0, 0
    for readings, rate in phases:
        for _ in range(readings):
            drafted, accepted = drafted + 100, accepted + rate
            news += judge.saw(0, EngineSample((), drafted=drafted, accepted=accepted))
    return judge.warning, news


def test_a_collapse_is_news_once_and_never_becomes_the_usual_rate():
    warning, news = acceptance((51, 70), (5000, 0))
    assert "accepts 0% of its draft tokens, against 70%" in warning
    assert news == 1


def test_it_is_cleared_only_by_a_clear_recovery():
    assert acceptance((51, 70), (20, 0), (20, 10))[0]
    assert acceptance((51, 70), (20, 0), (20, 40)) == (None, 1)


@pytest.mark.parametrize(
    "phases",
    [[(50, 70), (500, 15)], [(500, 0)], [(50, 4), (50, 0)], [(6, 90), (12, 0)], [(50, 70), (3, 0), (50, 70)]],
    ids=["another workload", "never any", "hardly any", "a short past", "one request"],
)
def test_no_collapse(phases):
    assert acceptance(*phases) == (None, 0)


@pytest.mark.parametrize(("generated", "warns"), [(8, False), (200, True)], ids=["canaries", "clients"])
def test_the_canarys_drafts_on_an_idle_server_are_no_collapse(generated, warns):
    """The n-grams of a count foretell the wrong numbers."""
    judge = AcceptanceJudge()
    for step in range(6):
        judge.saw(0, EngineSample((), generated=1000 * step, drafted=1000 * step, accepted=700 * step))
    for step in range(200):
        judge.saw(0, EngineSample((), generated=5000 + generated * step, drafted=5000 + 10 * step, accepted=3500))
    assert bool(judge.warning) == warns
