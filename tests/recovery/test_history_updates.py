"""What outlives vguard, and when it is dropped."""

import json
from dataclasses import replace

import pytest

from tests.recovery.support import ENCODER, VISION, Story, launch_of
from vguard.core.failure import Hint
from vguard.core.launch import Change
from vguard.recovery.history_updates import DAY, fingerprint, reset, resumed, stopped, without_failure
from vguard.recovery.names import BATCH, LENGTH, SEQUENCES, SYMM_MEM, UTILIZATION

ARGS = "--max-num-seqs 64 --api-key first-secret"


@pytest.fixture
def story():
    story = Story(ARGS)
    story.crash("gpu_oom")
    return story


def test_degraded_settings_outlive_vguard_and_a_new_key(story):
    launch = launch_of(ARGS.replace("first", "other"), env={"HOSTNAME": "another-pod"})
    assert resumed(story.history, launch, "safe") == (story.history, None)


@pytest.mark.parametrize(
    "launch", [{"args": ARGS + " -tp 2"}, {"args": ARGS, "version": "0.34.0"}, {"args": ARGS, "env": {"MAX_JOBS": "9"}}]
)
def test_another_command_or_version_starts_afresh(story, launch):
    history, line = resumed(story.history, launch_of(**launch), "safe")
    assert (history.changes, history.has_served) == ((), False)
    assert "--max-num-seqs" in line


def test_a_changed_config_file_is_another_command(tmp_path):
    prints = set()
    for text in ("max-num-seqs: 8\napi-key: aaaaaaaa", "max-num-seqs: 8\napi-key: bbbbbbbb", "max-num-seqs: 9"):
        (tmp_path / "c.yaml").write_text(text)
        prints.add(fingerprint(launch_of(f"--config {tmp_path}/c.yaml")))
    assert len(prints) == 2


def test_a_lower_degrade_level_drops_what_it_does_not_allow():
    story = Story(ARGS, model=VISION, degrade="all")
    assert set(story.crash("gpu_oom")) == {UTILIZATION, SEQUENCES, BATCH}
    story.degrade = "safe"
    assert BATCH in story.resume()
    assert set(story.degraded) == {UTILIZATION, SEQUENCES}
    story.degrade = "off"
    assert SEQUENCES in story.resume()
    assert (story.degraded, story.history.has_served) == ({}, True)


@pytest.mark.parametrize(
    ("name", "value"), [("--dtype", "half"), ("LD_PRELOAD", "1"), (SEQUENCES, "many"), ("MAX_JOBS", "1\0")]
)
def test_an_edited_history_cannot_change_what_recovery_may_not(story, name, value):
    step = replace(story.history.steps[0], changes=(Change(name, None, value, ""),))
    history, line = resumed(replace(story.history, steps=(step,)), story.base, "all")
    assert history.changes == ()
    assert "dropped" in line


def test_a_day_of_stable_serving_and_a_reset_drop_the_settings(story):
    assert stopped(story.history, DAY - 1).steps == story.history.steps
    for history in (stopped(story.history, DAY), reset(story.history)):
        assert (history.changes, history.failures, history.has_served) == ((), (), True)
        assert history.fingerprint == story.history.fingerprint


def test_an_automatic_length_is_pinned_and_is_no_degradation():
    story = Story("--max-model-len auto")
    story.serve(max_model_len=20000)
    story.serve(max_model_len=19000)
    story.resume()
    assert (story.launch.get(LENGTH), story.degraded) == (20000, {})
    assert stopped(story.history, DAY).pinned_length == 20000
    assert UTILIZATION not in story.crash("gpu_oom", kv_tokens=20000)
    story.fail_start("kv_cache_too_small", kv_gib=1.0, estimated_max_len=2000)
    story.fail_start("kv_cache_too_small", kv_gib=1.0, estimated_max_len=2000)
    assert story.outcome == 75
    assert "vguard reset" in story.plan.reason
    assert reset(story.history).changes == ()


def test_an_automatic_length_that_was_not_logged_keeps_its_cache():
    assert UTILIZATION not in Story("--max-model-len auto").crash("gpu_oom")


def test_a_refund_undoes_the_step_and_forgets_the_failure(story):
    before = story.degraded
    story.crash("silent_death")
    story.history, undos = without_failure(story.history, story.now)
    assert story.degraded == before
    assert [(undo.old, undo.new) for undo in undos if undo.name == SEQUENCES] == [(16, 32)]
    assert story.crash("silent_death")[SEQUENCES] == 16
    story.crash("cuda_fault")
    story.history, undos = without_failure(story.history, story.now)
    assert (undos, story.crash("cuda_fault")) == ((), {})


def test_saved_steps_that_fail_preflight_are_dropped_and_earlier_ones_kept(story):
    first = story.degraded
    step = replace(story.history.steps[0], remedy="smaller-batches", changes=(Change(BATCH, 1024, 16, ""),))
    story.history = replace(story.history, steps=(*story.history.steps, step))
    assert story.resume() == f"saved settings are dropped ({BATCH}): they do not pass the check batch-sequences"
    assert story.degraded == first


def test_a_saved_batch_below_an_encoders_length_is_dropped(story):
    story.context["model"] = ENCODER
    assert "batched-tokens" in story.resume()
    assert story.degraded == {}


def test_a_variable_that_the_user_has_set_since_is_not_overridden():
    story = Story("-tp 2")
    story.crash("nccl_error"), story.crash("nccl_error")
    assert story.degraded[SYMM_MEM] == "0"
    story.base = launch_of("-tp 2", env={SYMM_MEM: "1"})
    assert SYMM_MEM in story.resume()
    assert story.degraded == {}


def test_the_record_of_a_failed_start_lets_nobody_test_guesses_at_a_password():
    def recorded(password):
        config = {"max_cudagraph_capture_size": 512, "inductor_compile_config": {"cache": f"redis://u:{password}@h"}}
        story = Story(f"--compilation-config '{json.dumps(config)}'")
        assert "--compilation-config" in story.fail_start("gpu_oom", Hint.GRAPH_CAPTURE)
        story.fail_start("gpu_oom", Hint.GRAPH_CAPTURE)
        return story.history.failed_starts

    assert recorded("1234") == recorded("5678")
    assert len(recorded("1234")) == 2
