"""A smaller batch is one that this kind of model can run with."""

import pytest

from tests.recovery.support import EMBEDDER, ENCODER, MAMBA, SPEECH, TEXT, VISION, Story, gpu
from vguard.core.facts import Facts, ModelFacts
from vguard.recovery.names import BATCH, EAGER, SEQUENCES, UTILIZATION

LIMITS = "--max-num-seqs 64 --max-num-batched-tokens 8192"
LAST_TOKEN = ModelFacts(multimodal=False, max_len=8192, may_pool=True)


def at_its_end(story, cause="gpu_oom", **figures):
    for _ in range(12):
        story.crash(cause, **figures)
    return story.degraded


@pytest.mark.parametrize("version", ["0.9.0", "0.10.2", "0.35.0", "0.36.0"])
@pytest.mark.parametrize("gpus", [(), (gpu(),)])
@pytest.mark.parametrize("model", [ENCODER, EMBEDDER, LAST_TOKEN, None])
def test_a_model_that_may_take_whole_prompts_keeps_its_batch_and_gets_the_other_cuts(model, gpus, version):
    assert set(Story("", version, model=model, gpus=gpus).crash("gpu_oom")) == {UTILIZATION, SEQUENCES}


def test_an_encoders_batch_comes_down_to_its_length_from_the_value_in_force():
    story = Story("--max-model-len 3000", model=ENCODER, gpus=(gpu(),))
    assert at_its_end(story)[BATCH] == 3000
    assert [change.old for change in story.history.degraded if change.name == BATCH] == [8192]


@pytest.mark.parametrize(("args", "batch"), [("", 512), ("--enable-chunked-prefill", None)])
def test_a_pooling_model_is_chunked_if_vllm_itself_chose_that(args, batch):
    assert at_its_end(Story(args, "0.10.2", model=LAST_TOKEN, gpus=(gpu(),)), batched_tokens=8192).get(BATCH) == batch


@pytest.mark.parametrize(
    ("args", "version", "model", "batch"),
    [
        ("--enable-prefix-caching", "0.20.0", MAMBA, None),
        ("--mamba-cache-mode align", "0.20.0", None, None),
        ("--no-enable-prefix-caching", "0.20.0", MAMBA, 4096),
        ("--enable-prefix-caching", "0.27.0", MAMBA, 4096),
        ("--enable-prefix-caching", "0.20.0", TEXT, 4096),
        ("--disable-chunked-mm-input", "0.35.0", VISION, None),
        ("", "0.35.0", SPEECH, None),
    ],
)
def test_a_batch_that_must_hold_a_block_or_an_item_of_unknown_size_is_kept(args, version, model, batch):
    story = Story(f"{LIMITS} {args}", version, model=model, degrade="all")
    assert story.crash("gpu_oom", batched_tokens=8192).get(BATCH) == batch


@pytest.mark.parametrize("version", ["0.15.1", "0.36.0"])
@pytest.mark.parametrize(
    "graphs",
    [
        "--cudagraph-capture-sizes 8 2048 --max-cudagraph-capture-size 2048",
        "-cc.cudagraph_capture_sizes [8,2048] -cc.max_cudagraph_capture_size 2048",
    ],
)
def test_a_cut_that_fails_preflight_is_left_out_until_it_passes(graphs, version):
    story = Story(f"{LIMITS} {graphs}", version)
    while EAGER not in story.crash("gpu_oom"):
        assert story.degraded[BATCH] >= 2048
    assert story.degraded[SEQUENCES] == 8
    assert story.crash("gpu_oom") == {BATCH: 1024}


def test_sequences_stay_above_the_ranks_that_share_the_sampling():
    assert at_its_end(Story(f"{LIMITS} -tp 16 --enable-batch-sharded-sampling"))[SEQUENCES] == 16


def test_a_remedy_that_fails_preflight_is_skipped_for_the_next():
    cramped = Facts(shm_free=2**27, shm_total=2**27)  # enough for Ray, and not for the queues of mp
    story = Story(f"{LIMITS} -tp 2 --distributed-executor-backend ray", "0.10.2", private_ray=True, host=cramped)
    story.crash("ray_timeout")
    assert story.crash("ray_timeout") == {SEQUENCES: 32, BATCH: 4096}


@pytest.mark.parametrize("cause", ["gpu_oom", "silent_death", "gpu_hardware"])
def test_a_vllm_for_another_platform_takes_nothing_from_an_nvidia_gpu(cause):
    stories = [Story(host=Facts(platform="cpu"), gpus=gpus) for gpus in ((), (gpu(0.99, fault="lost"),))]
    for story in stories:
        story.crash(cause, batched_tokens=2048)
    assert stories[0].plan == stories[1].plan
