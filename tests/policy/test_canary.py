import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.core.samples import ModelOutput
from vguard.policy.canary import CanaryJudge, flaw_in

SOUND, OTHER, BANGS = ModelOutput(" 5, 6, 7"), ModelOutput(" and so on"), ModelOutput("!!!!!!!!")


def judged(*outputs, judge=None):
    judge = judge or CanaryJudge()
    for output in outputs:
        assert judge.corruption is None
        judge.answered(output)
    return judge


@pytest.mark.parametrize(
    ("output", "flaw"),
    [
        (SOUND, None),
        (ModelOutput(" 5, 5, 5, 5,", (-0.1, -9999.0, 0.0)), None),
        (ModelOutput(" 5.00000"), None),
        (BANGS, "repeats"),
        (ModelOutput(" 5" + "<|endoftext|>" * 7), "repeats"),
        (ModelOutput(" 5" + "\n" * 7), "repeats"),
        (ModelOutput(""), "empty"),
        (ModelOutput(" 5, 6", (-0.1, math.nan)), "not finite"),
        (ModelOutput(None, (0.6, 0.8)), None),
        (ModelOutput(None, (0.0,)), None),
        (ModelOutput(None, (0.0, 0.0)), "zeros"),
        (ModelOutput(None, (0.6, math.inf)), "not finite"),
    ],
)
def test_flaws(output, flaw):
    assert flaw in flaw_in(output) if flaw else flaw_in(output) is None


def test_three_flaws_in_a_row_are_proof_and_are_asked_for_at_once():
    assert not judged(SOUND).asks_again
    judge = judged(SOUND, BANGS, BANGS, SOUND, BANGS, BANGS)
    assert judge.asks_again
    judge.answered(BANGS)
    assert "repeats one token" in judge.corruption
    judge.answered(BANGS)
    assert (judge.corruption, judge.asks_again) == (None, False), "once, and then no flood of canaries"


def test_a_model_that_began_broken_is_never_restarted():
    judge = judged(*[BANGS] * 10)
    assert "when vLLM came up" in judge.broken
    assert judged(SOUND, judge=judge).broken is None
    assert judged(*[BANGS] * 10, judge=judge).broken


@pytest.mark.parametrize(("first", "later"), [(" 5" + " the" * 5 + ".", " the" * 8), ("\n" * 7 + "The", "\n" * 8)])
def test_a_model_that_repeats_itself_from_the_first_may_do_so_for_longer(first, later):
    judge = judged(ModelOutput(first), *[ModelOutput(later)] * 10)
    assert judge.changed
    assert judge.corruption is judge.broken is None
    assert judged(ModelOutput(first), *[BANGS] * 3).corruption
    assert judged(ModelOutput(first), *[ModelOutput(later, (math.nan,))] * 3).corruption


def test_one_flaw_at_the_start_is_forgotten():
    assert judged(BANGS, SOUND, BANGS, BANGS, BANGS).corruption


def test_flaws_after_a_sleep_or_an_update_only_warn_until_the_answer_is_sound():
    judge = judged(SOUND)
    judge.weights_may_change()
    assert "sleep or a weight update" in judged(*[BANGS] * 10, judge=judge).broken
    judged(*[OTHER] * 5, judge=judge)
    assert judge.broken is judge.changed is None
    assert judged(BANGS, BANGS, BANGS, judge=judge).corruption


def test_another_answer_gets_one_closer_look_then_a_warning_and_in_the_end_is_adopted():
    judge = judged(SOUND, OTHER)
    assert judge.asks_again
    assert not judged(OTHER, judge=judge).asks_again
    assert judge.changed is None
    assert judged(OTHER, judge=judge).changed
    assert judged(*[OTHER] * 20, judge=judge).changed is None


def test_an_answer_that_batching_changes_now_and_then_gets_no_warning():
    judge = judged(SOUND)
    for output in [OTHER, OTHER, SOUND] * 5:
        assert judged(output, judge=judge).changed is None


@pytest.mark.parametrize(("later", "warns"), [((0.601, 0.799), False), ((0.8, -0.6), True), ((1.0,), True)])
def test_embeddings_are_compared_by_direction(later, warns):
    assert bool(judged(ModelOutput(None, (0.6, 0.8)), *[ModelOutput(None, later)] * 3).changed) == warns


@given(st.lists(st.sampled_from([SOUND, OTHER, ModelOutput(" x y z"), ModelOutput(None, (1e300, 2.0))])))
def test_answers_without_a_flaw_never_restart_and_are_never_asked_for_twice_at_once(outputs):
    judge, asked = CanaryJudge(), False
    for output in outputs:
        judge.answered(output)
        assert not (judge.corruption or judge.broken or (asked and judge.asks_again))
        asked = judge.asks_again
