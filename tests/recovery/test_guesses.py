"""A remedy for an unknown cause costs little, and expires."""

from dataclasses import replace

import pytest

from tests.recovery.support import ENCODER, VISION, Story, gpu
from vguard.core.documents import plain
from vguard.core.failure import Hint
from vguard.core.history import History
from vguard.recovery import names
from vguard.recovery.history_updates import DAY, stopped
from vguard.recovery.names import BATCH, SEQUENCES, UTILIZATION
from vguard.store import codec

LIMITS = "--max-num-seqs 256 --max-num-batched-tokens 8192"
HALF = {SEQUENCES: 128, BATCH: 4096}
ONE_STREAM = {"peak_seqs": 1, "peak_batched_tokens": 1}


@pytest.mark.parametrize(
    "causes", [["silent_death"], ["hang"], ["worker_timeout"], ["ray_timeout"], ["hang", "silent_death"]]
)
def test_all_guesses_together_leave_half_of_each_limit(causes):
    story = Story(LIMITS)
    for cause in causes * 8:
        story.crash(cause, **ONE_STREAM)
        story.resume()
    assert story.degraded == HALF


def test_a_cut_for_a_known_cause_does_not_make_room_for_more_guesses():
    story = Story(LIMITS)
    story.crash("silent_death"), story.crash("gpu_oom"), story.crash("hang")
    assert (story.crash("hang"), story.degraded[SEQUENCES]) == ({}, 64)


@pytest.mark.parametrize(
    ("gpus", "logged", "steps"),
    [((), None, {}), ((), 2048, {BATCH: 1024}), ((gpu(),), None, {SEQUENCES: 512, BATCH: 4096})],
)
def test_a_default_that_is_not_known_is_left_alone(gpus, logged, steps):
    assert Story("", "0.10.2", gpus=gpus).crash("silent_death", batched_tokens=logged, **ONE_STREAM) == steps


def test_a_default_batch_that_falls_with_the_sequences_is_not_halved_twice():
    story = Story("--max-num-seqs 16 --max-model-len 512", model=ENCODER, gpus=(gpu(),))
    assert story.crash("silent_death") == {SEQUENCES: 8, BATCH: 4096}


def test_the_v0_engine_does_not_bring_its_smaller_default_along():
    story = Story("--max-model-len 4096", "0.10.2", model=VISION, gpus=(gpu(),))
    for _ in range(5):
        story.crash("hang")
    assert (story.degraded[names.USE_V1], story.degraded[SEQUENCES]) == ("0", 512)


def test_half_of_the_kv_cache_is_left():
    story = Story(f"{LIMITS} --gpu-memory-utilization 0.9 --max-model-len 1000", gpus=(gpu(0.99),))
    assert story.crash("silent_death", kv_gib=4.0, kv_tokens=100000)[UTILIZATION] == 0.88


@pytest.fixture
def guessed():
    story = Story(LIMITS)
    assert story.crash("silent_death") == HALF
    return story


@pytest.mark.parametrize("cause", ["silent_death", "engine_bug", "none", "gpu_busy", "disk_full"])
def test_the_start_after_a_day_has_no_guess(guessed, cause):
    assert guessed.crash(cause, after=DAY) == {SEQUENCES: 256, BATCH: 8192}
    assert (guessed.degraded, guessed.plan.steps[0].old) == ({}, 128)
    assert "a day of stable serving" in guessed.plan.reason
    assert guessed.crash("silent_death") == HALF


def test_a_day_in_pieces_is_not_stable(guessed):
    assert [guessed.crash("none", after=DAY * 0.6) for _ in range(2)] == [{}, {}]


@pytest.mark.parametrize(
    ("end", "kept"),
    [
        (lambda story: None, {}),  # the host lost its power
        (lambda story: story.fail("none", "serving"), HALF),
        (lambda story: setattr(story, "history", stopped(story.history, 30)), HALF),
    ],
    ids=["unseen", "failed", "stopped"],
)
def test_a_new_run_drops_a_guess_unless_its_serving_is_known_to_have_been_short(guessed, end, kept):
    guessed.serve()
    end(guessed)
    guessed.now += DAY
    assert bool(guessed.resume()) == (not kept)
    assert guessed.degraded == kept


def test_a_guess_in_a_history_of_the_first_release_expires(guessed):
    guessed.serve(DAY)
    document = {key: value for key, value in plain(guessed.history).items() if key != "stopped_at"}
    guessed.history = codec.build(History, codec.parse(codec.dump(document)))
    assert SEQUENCES in guessed.resume()


def test_remedies_for_known_causes_outlast_the_guess_that_they_went_on_from():
    story = Story(f"{LIMITS} -tp 2")
    story.crash("nccl_error", Hint.MULTICAST), story.crash("nccl_error"), story.crash("silent_death")
    story.crash("gpu_oom")
    story.crash("none", after=DAY)
    assert story.degraded == {names.NVLS: "0", UTILIZATION: 0.9, SEQUENCES: 64, BATCH: 2048}
    assert [change.old for change in story.history.degraded[-2:]] == [256, 8192]


def test_a_later_step_that_needs_the_guess_goes_with_it():
    story = Story("--max-num-seqs 2000 --max-num-batched-tokens 4000")
    story.crash("silent_death"), story.crash("gpu_oom")
    guess, known = story.history.steps
    only_batch = replace(known, changes=tuple(change for change in known.changes if change.name == BATCH))
    story.history = replace(story.history, steps=(guess, only_batch))
    assert story.degraded == {SEQUENCES: 1000, BATCH: 1000}
    story.crash("none", after=DAY)
    assert story.degraded == {}


def test_what_made_a_start_work_is_no_guess():
    story = Story("-tp 2", "0.10.2")
    story.fail_start("nccl_error"), story.fail_start("nccl_error")
    story.crash("none", after=DAY)
    assert story.degraded == {names.NO_CUSTOM_ALL_REDUCE: True}
