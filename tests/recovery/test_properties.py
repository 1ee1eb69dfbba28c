"""Random sequences of failures: recovery ends, keeps its floors, repeats no failed start and keeps promise 5."""

import json
import math
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.recovery.support import TEXT, VISION, Story, gpu
from vguard.core.documents import plain
from vguard.core.failure import Cause, Hint
from vguard.core.history import History
from vguard.launch.edit import command_line, environment
from vguard.launch.read import read_serve
from vguard.recovery import names
from vguard.recovery.plan import MAX_WAITS
from vguard.releases import defaults
from vguard.releases.table import has_flag
from vguard.store import codec

PROMISED = "--dtype half --quantization awq --tensor-parallel-size 2 --port 8123 --host 127.0.0.1 --api-key example-key"
PROMISED_FLAGS = ["--model", "--pipeline-parallel-size", "--data-parallel-size", *PROMISED.split()[::2]]
ENV = {"CUDA_VISIBLE_DEVICES": "2,3", "VLLM_API_KEY": "other-key"}
OPTIONS = [
    ["--max-num-seqs 4", "--max-num-seqs 64", "--max-num-seqs 2000"],
    ["--max-num-batched-tokens 2048", "--max-num-batched-tokens 40000"],
    ["--max-model-len 2000", "--max-model-len 32768"],
    ["--gpu-memory-utilization 0.3", "--gpu-memory-utilization 0.98"],
    ["--distributed-executor-backend ray"],
    ["--enforce-eager", """--speculative-config '{"method": "ngram", "num_speculative_tokens": 2}'"""],
]
OUTSIDE = {Cause.GPU_BUSY, Cause.PORT_IN_USE, Cause.RAY_CLUSTER, Cause.MODEL_UNAVAILABLE, Cause.NONE}
OUTSIDE |= {Cause.GPU_HARDWARE, Cause.DISK_FULL}
REMEDIED = [Cause.GPU_OOM, Cause.KV_CACHE_TOO_SMALL, Cause.HOST_OOM, Cause.HANG, Cause.MULTIMODAL_MISMATCH]

stories = st.builds(
    Story,
    args=st.tuples(*(st.sampled_from(["", *choices]) for choices in OPTIONS)).map(lambda a: " ".join([PROMISED, *a])),
    version=st.sampled_from(["0.35.0", "0.8.2", "0.9.0", "0.10.2", "0.11.0", "0.15.0", "0.24.0", None]),
    env=st.just(ENV),
    degrade=st.sampled_from(["all", "safe", "safe", "off"]),
    model=st.sampled_from([TEXT, VISION, None]),
    gpus=st.sampled_from([(), (gpu(0.99), gpu(0.99, index=1))]),
    private_ray=st.booleans(),
)
figures = st.fixed_dictionaries(
    {},
    optional={
        "peak_seqs": st.integers(0, 3000),
        "peak_batched_tokens": st.integers(0, 50000),
        "kv_gib": st.floats(-5, 70),
        "kv_tokens": st.integers(0, 10**6),
        "weights_gib": st.floats(0, 70),
        "estimated_max_len": st.integers(0, 40000),
        "mamba_max_seqs": st.integers(0, 2000),
        "item_tokens": st.integers(0, 50000),
        "items_found": st.integers(0, 5),
    },
)
failures = st.tuples(
    st.sampled_from(REMEDIED) | st.sampled_from(Cause),
    st.sampled_from(["serving", "startup"]),
    st.frozensets(st.sampled_from([hint for hint in Hint if hint is not Hint.PEER_LOST]), max_size=2),
    figures,
)


@settings(max_examples=40)
@given(stories, st.lists(failures, min_size=1, max_size=6))
def test_any_round_of_failures_that_repeats_for_ever(story, rounds):
    """With no restart budget at all, it gives up or stops changing anything."""
    failed, retries, first_peak, quiet = set(), Counter(), None, 0
    for turn in range(200):
        cause, phase, hints, logged = rounds[turn % len(rounds)]
        before = story.launch
        if phase == "serving":
            story.serve()
            failed.discard(started(before))
            retries.clear()
            first_peak = first_peak or logged.get("peak_seqs")
        elif cause not in OUTSIDE and not (Hint.TRANSIENT in hints and cause in (Cause.ENVIRONMENT, Cause.CUDA_FAULT)):
            failed.add(started(before))
        steps = story.fail(cause, phase, hints, **logged)
        if story.plan.action == "give_up":
            assert story.outcome == 75 or not story.history.has_served
            return
        after = story.launch
        assert set(steps) == {name for name in (*names.FLAGS, *names.VARIABLES) if before.get(name) != after.get(name)}
        if steps:
            quiet = 0
            assert started(after) not in failed
            check_floors(story, steps, first_peak)
            check_promises(story)
            assert codec.build(History, codec.parse(codec.dump(plain(story.history)))) == story.history
            continue
        if phase == "startup":
            retries[cause, story.plan.action] += 1
            assert retries[cause, story.plan.action] <= (MAX_WAITS if story.outcome == "wait" or cause == "none" else 1)
        quiet += 1
        if quiet > (MAX_WAITS + 1) * len(rounds):
            assert any(phase == "serving" for _, phase, _, _ in rounds), "only the budget may end a server that serves"
            return
    raise AssertionError("recovery did not end")


def started(launch):
    return json.dumps({name: launch.get(name) for name in (*names.FLAGS, *names.VARIABLES)}, sort_keys=True)


def check_floors(story, steps, first_peak):
    base, launch, gpus = story.base, story.launch, story.context["gpus"]
    batch, sequences = defaults.default_batch(launch, gpus)
    own_batch, own_sequences = defaults.default_batch(base, gpus)
    assert batch >= sequences
    assert sequences >= min(8, own_sequences)
    assert batch >= min(512, own_batch)
    assert defaults.utilization(launch) >= defaults.utilization(base) * 2 / 3 - 1e-6
    assert (launch.integer(names.LENGTH) or 128) >= 128
    lowered = any(step.name == names.SEQUENCES and not step.reason.startswith("undone") for step in story.plan.steps)
    if lowered and first_peak:
        assert sequences >= math.ceil(first_peak / 4)
    if story.degrade == "off":
        assert not steps
    if story.degrade == "safe":
        assert launch.get(names.MM_LIMIT) is None
        assert names.LENGTH not in steps or not (story.history.has_served or base.given(names.LENGTH))
        assert story.context["model"] is not VISION or (launch.integer(names.BATCH) or own_batch) >= min(
            own_batch, 2048
        )


def check_promises(story):
    """Judged by what vLLM would read from the new command line."""
    base, launch = story.base, story.launch
    read = read_serve("vllm", command_line(launch)[2:], environment(launch), base.version)
    assert [read.get(flag) for flag in PROMISED_FLAGS] == [base.get(flag) for flag in PROMISED_FLAGS]
    assert {name: read.env[name] for name in ENV} == ENV
    assert set(read.remarks) <= set(base.remarks)
    for change in story.history.changes:
        assert change.name in (*names.FLAGS, *names.VARIABLES)
        assert not change.is_flag or has_flag(base.version, change.name)
        assert read.get(change.name) == change.new
