"""Every ladder, run to its end, for each kind of model and release."""

from dataclasses import replace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.recovery.support import EMBEDDER, ENCODER, MAMBA, SPARK, SPEECH, TEXT, VISION, Story, gpu
from vguard.core.facts import Facts
from vguard.core.failure import Cause, Hint
from vguard.launch.edit import command_line, environment
from vguard.launch.read import read_serve
from vguard.preflight.run import run_rules
from vguard.recovery.names import BATCH
from vguard.releases.known import treated_as
from vguard.releases.table import has_flag

NGRAM = """--speculative-config '{"method": "ngram", "num_speculative_tokens": 7}'"""
OPTIONS = [
    ["--max-num-seqs 16", "--max-num-seqs 300"],
    ["--max-num-batched-tokens 16384", "--max-num-batched-tokens 40000"],
    ["--max-model-len 400", "--max-model-len 3000"],
    ["-tp 2", "-tp 2 --distributed-executor-backend ray"],
    ["--no-enable-chunked-prefill", "--enable-prefix-caching", "--runner pooling"],
    [NGRAM, f"{NGRAM} --enable-lora", f"{NGRAM} --per-request-spec-decode-metrics summary"],
    ["--cudagraph-capture-sizes 8 1500 --max-cudagraph-capture-size 1500", "--max-num-active-seqs 12"],
]
each_model = pytest.mark.parametrize(
    "model",
    [TEXT, VISION, ENCODER, EMBEDDER, SPEECH, MAMBA, None],
    ids=["text", "vision", "encoder", "embedder", "speech", "mamba", "unread"],
)
RELEASES = ["0.35.0", "0.8.1", "0.9.0", "0.10.2", "0.11.0", "0.15.1", "0.20.0", "0.28.0", "0.36.0", None]
FIGURES = {"estimated_max_len": 2000, "item_tokens": 5000, "items_found": 1, "peak_seqs": 3, "peak_batched_tokens": 9}
# One for each ladder, and for each remedy that only a hint brings in.
FAILURES = [
    *((cause, phase, ()) for cause in Cause for phase in ("serving", "startup")),
    *((Cause.GPU_OOM, "startup", (hint,)) for hint in (Hint.WARM_UP, Hint.GRAPH_CAPTURE)),
    (Cause.NCCL_ERROR, "serving", (Hint.MULTICAST,)),
    (Cause.ENGINE_BUG, "serving", (Hint.SPECULATION, Hint.ASYNC_SCHEDULING, Hint.CUDA_GRAPH, Hint.MULTIMODAL_CACHE)),
]
MEMORY = [failure for failure in FAILURES if failure[0] in (Cause.GPU_OOM, Cause.HOST_OOM, Cause.KV_CACHE_TOO_SMALL)]


@st.composite
def stories(draw, model):
    version = draw(st.sampled_from(RELEASES))
    known = Story("", version).base.version
    chosen = [draw(st.sampled_from(["", *choices])) for choices in OPTIONS]
    usable = (
        words for words in chosen if all(has_flag(known, w.replace("--no-", "--")) for w in words.split() if "--" in w)
    )
    story = Story(
        " ".join(usable),
        version,
        degrade=draw(st.sampled_from(["all", "safe"])),
        model=model and replace(model, longest=model.max_len, length_certain=True, shape_certain=True),
        gpus=draw(st.sampled_from([(), (gpu(0.99), gpu(0.99, index=1)), (SPARK, SPARK)])),
        private_ray=draw(st.booleans()),
    )
    assume(not any(severity == "error" for _, severity in trouble(story, story.base)))
    return story


def as_vllm_reads(launch):
    return read_serve("vllm", command_line(launch)[2:], environment(launch), treated_as(launch.version))


def trouble(story, launch):
    facts = Facts(model=story.context["model"], used_gpus=story.context["gpus"])
    found = run_rules(as_vllm_reads(launch), facts)
    return {(finding.rule, finding.severity) for finding in found if finding.severity in ("error", "warning")}


@each_model
@settings(max_examples=2)
@given(data=st.data())
def test_no_ladder_leads_to_a_launch_that_preflight_or_the_model_rejects(model, data):
    story = data.draw(stories(model))
    fresh = story.history
    for failure in FAILURES:
        story.history = fresh
        run_to_the_end(story, *failure)


@each_model
@settings(max_examples=5)
@given(data=st.data(), failures=st.lists(st.sampled_from(MEMORY) | st.sampled_from(FAILURES), min_size=1, max_size=3))
def test_nor_does_one_ladder_after_another(model, data, failures):
    story = data.draw(stories(model))
    for failure in failures:
        run_to_the_end(story, *failure)


def run_to_the_end(story, cause, phase, hints):
    unchanged = 0
    for _ in range(40):
        if phase == "serving":
            story.serve()
        if story.fail(cause, phase, hints, **FIGURES):
            assert trouble(story, story.launch) <= trouble(story, story.base), (cause, phase, story.degraded)
            check_whole_prompts(story)
        elif (unchanged := unchanged + 1) == 2:  # some remedies wait for a repeat
            return
    raise AssertionError(f"the ladder of {cause} has no end")


def check_whole_prompts(story):
    """Not left to preflight, which knows no more of a model than its files say."""
    read, model = as_vllm_reads(story.launch), story.context["model"]
    if model is None or model.encoder or model.may_pool or read.get("--runner"):
        batch, length = read.integer(BATCH), read.integer("--max-model-len") or (model and model.max_len)
        cut = any(change.name == BATCH and (change.old or 2**20) > change.new for change in story.history.degraded)
        assert not cut or (length and batch >= length)
