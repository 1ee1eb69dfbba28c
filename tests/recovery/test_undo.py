"""A step that itself breaks the start is undone and not tried again."""

import pytest

from tests.recovery.support import VISION, Story
from vguard.core.failure import Hint
from vguard.recovery.names import BACKEND, BATCH, EAGER, SEQUENCES, UTILIZATION

LIMITS = "--max-num-seqs 256 --max-num-batched-tokens 8192 --gpu-memory-utilization 0.9"
ORIGINAL = {UTILIZATION: 0.9, SEQUENCES: 256, BATCH: 8192}


def test_a_cut_that_starves_the_cache_is_undone_alone():
    story = Story(LIMITS)
    story.crash("gpu_oom")
    story.crash("gpu_oom")
    assert story.fail_start("kv_cache_too_small") == {UTILIZATION: 0.85}
    assert (story.plan.steps[0].old, story.plan.steps[0].reason.split(":")[0]) == (0.8, "undone")
    assert story.degraded == {UTILIZATION: 0.85, SEQUENCES: 64, BATCH: 2048}
    assert story.crash("gpu_oom") == {SEQUENCES: 32, BATCH: 1024}


def test_a_cut_is_undone_even_if_it_has_served():
    story = Story(LIMITS)
    story.crash("gpu_oom")
    story.crash("engine_bug")
    assert story.fail_start("kv_cache_too_small") == {UTILIZATION: 0.9}


@pytest.mark.parametrize("cause", ["invalid_args", "engine_bug", "compile_error", "environment"])
def test_a_whole_step_is_undone_and_the_next_failure_gets_the_next_remedy(cause):
    story = Story(LIMITS)
    story.crash("gpu_oom")
    assert (story.fail_start(cause), story.degraded) == (ORIGINAL, {})
    story.resume()
    assert story.crash("gpu_oom") == {EAGER: True}


@pytest.mark.parametrize("between", [lambda story: None, Story.resume], ids=["one run", "a run for each start"])
def test_a_death_that_may_be_chance_is_retried_before_the_step_is_blamed(between):
    story = Story(LIMITS)
    story.crash("gpu_oom")
    assert story.fail_start("silent_death") == {}
    between(story)
    assert story.fail_start("silent_death") == ORIGINAL


@pytest.mark.parametrize("cause", ["port_in_use", "gpu_busy", "disk_full", "model_unavailable"])
def test_trouble_from_outside_is_not_blamed_on_the_step(cause):
    story = Story(LIMITS)
    taken = story.crash("gpu_oom")
    while story.outcome != 75:
        story.fail_start(cause)
    assert story.degraded == taken


def test_undoing_never_returns_to_a_start_that_failed():
    story = Story(LIMITS, "0.33.0")
    story.fail_start("gpu_oom", Hint.GRAPH_CAPTURE)
    story.fail_start("gpu_oom", Hint.GRAPH_CAPTURE)
    assert story.fail_start("invalid_args") == {"--max-cudagraph-capture-size": None, EAGER: True}
    assert (story.fail_start("invalid_args"), story.outcome) == ({}, 75)


def test_a_step_that_got_the_start_further_stays():
    story = Story(LIMITS)
    story.fail_start("gpu_oom", Hint.WARM_UP)
    story.fail_start("compile_error")
    assert story.degraded == {SEQUENCES: 128, "VLLM_DISABLE_COMPILE_CACHE": "1"}


def test_a_larger_batch_that_does_not_fit_is_tried_smaller_next_time():
    story = Story("--max-num-batched-tokens 2048", "0.10.2", model=VISION)
    assert story.crash("hang") == {BATCH: 8192}
    assert story.fail_start("gpu_oom", Hint.WARM_UP) == {BATCH: 2048}
    assert story.crash("hang") == {BATCH: 4096}


def test_a_batch_cut_below_a_multimodal_item_is_undone():
    story = Story(LIMITS, model=VISION, degrade="all")
    story.crash("gpu_oom")
    assert story.fail_start("multimodal_mismatch", item_tokens=5000) == {BATCH: 8192}


def test_ray_comes_back_if_mp_lacks_shared_memory():
    story = Story("-tp 2 --distributed-executor-backend ray", "0.10.0", private_ray=True)
    story.crash("ray_timeout")
    assert story.crash("ray_timeout") == {BACKEND: "mp"}
    assert story.fail_start("shm_exhausted") == {BACKEND: "ray"}
    assert BACKEND not in story.crash("ray_timeout")


def test_saved_settings_that_a_swapped_vllm_rejects_are_dropped():
    story = Story(LIMITS, version=None)
    story.crash("gpu_oom")
    story.serve()
    story.resume()
    assert story.fail_start("invalid_args") == ORIGINAL
