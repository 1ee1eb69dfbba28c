import pytest

from tests.diagnosis.logs import SERVING, VANISHED, scan
from tests.recovery.support import GIB, TEXT, VISION, Story
from vguard.core.failure import Cause, Diagnosis, Hint, Leak
from vguard.diagnosis.leak_evidence import with_leak
from vguard.shield.handle import crash_for_requests

BATCHES = "--max-num-seqs 256 --max-num-batched-tokens 8192"


def after_growth(cause, room, *hints):
    return with_leak(Diagnosis(cause, "serving", "It died", hints=frozenset(hints)), Leak(12 * GIB, 7200, room, 60))


@pytest.mark.parametrize("cause", [Cause.HOST_OOM, Cause.SILENT_DEATH])
@pytest.mark.parametrize(("model", "changed"), [(TEXT, []), (VISION, ["--mm-processor-cache-gb"])])
def test_a_leak_is_named_and_shrinks_no_batches(cause, model, changed):
    diagnosis = after_growth(cause, GIB)
    assert (diagnosis.cause, diagnosis.summary) == (cause, "It died, after a leak of host memory")
    assert diagnosis.evidence[0].text == "vLLM's host memory grew steadily by 12.0 GiB in 2 h 0 min, which left 1.0 GiB"
    story = Story(BATCHES, model=model)
    assert [[*story.crash(cause, *diagnosis.hints)] for _ in range(3)] == [changed, [], []]
    assert story.outcome == "restart"


@pytest.mark.parametrize(("cause", "room"), [(Cause.HOST_OOM, 20 * GIB), (Cause.SILENT_DEATH, 8 * GIB)])
def test_growth_that_left_much_room_is_only_mentioned(cause, room):
    diagnosis = after_growth(cause, room)
    assert (diagnosis.summary, len(diagnosis.evidence)) == ("It died", 1)
    assert "--max-num-seqs" in Story(BATCHES).crash(cause, *diagnosis.hints)


@pytest.mark.parametrize(("cause", "hints"), [(Cause.GPU_OOM, ()), (Cause.SILENT_DEATH, (Hint.PEER_LOST,))])
def test_a_leak_does_not_explain_another_cause(cause, hints):
    assert after_growth(cause, 0, *hints) == Diagnosis(cause, "serving", "It died", hints=frozenset(hints))


@pytest.mark.parametrize("cause", [Cause.HOST_OOM, Cause.SILENT_DEATH])
def test_the_saved_log_gets_the_same_advice(cause):
    live = after_growth(cause, GIB)
    saved = scan(SERVING, VANISHED, [f"vguard: cause: {cause} while serving: {live.summary}"]).diagnose()
    assert (saved.cause, saved.summary, saved.advice) == (cause, live.summary, live.advice)


def test_the_shield_suspects_no_request_of_a_leak():
    assert crash_for_requests(after_growth(Cause.HOST_OOM, GIB), "1") is None
    assert crash_for_requests(after_growth(Cause.HOST_OOM, 20 * GIB), "1")
