"""The rows of the remedy table that are not about memory, and the limits on every row."""

import pytest

from tests.diagnosis.logs import STARTING, failed_start, scan
from tests.recovery.support import TEXT, VISION, Story, gpu
from vguard.core.failure import Cause, Hint
from vguard.recovery import names
from vguard.recovery.names import ASYNC, BACKEND, BATCH, EAGER, MM_LIMIT, RAY_GET, RAY_SUBMIT, SEQUENCES, USE_V1
from vguard.recovery.plan import MAX_WAITS

RAY = "-tp 2 --distributed-executor-backend ray --max-num-seqs 64 --max-num-batched-tokens 4096"
HALVED = {SEQUENCES: 32, BATCH: 2048}
LIMITS = "--max-num-seqs 64 --max-num-batched-tokens 4096"


def crashes(story, count, cause, *hints):
    return [story.crash(cause, *hints) for _ in range(count)]


def test_ray_timeouts_then_the_mp_backend_then_smaller_batches():
    taken = crashes(Story(RAY, "0.9.0", private_ray=True), 3, "ray_timeout")
    assert taken == [{RAY_GET: "300", RAY_SUBMIT: "300"}, {BACKEND: "mp"}, HALVED]


@pytest.mark.parametrize(
    ("args", "version", "context"),
    [
        ("", "0.9.0", {}),
        ("-dp 2 --data-parallel-backend ray", "0.10.0", {"private_ray": True}),
        ("-pp 2", "0.8.2", {"private_ray": True}),
        ("", "0.9.0", {"private_ray": True, "gpus": (gpu(),)}),
    ],
)
def test_ray_is_kept_where_mp_could_not_take_its_place(args, version, context):
    assert crashes(Story(f"{RAY} {args}", version, **context), 2, "ray_timeout")[1] == HALVED


@pytest.mark.parametrize(
    ("version", "env", "steps"),
    [
        ("0.10.0", {}, {RAY_GET: "600", RAY_SUBMIT: "600"}),
        ("0.10.0", {RAY_GET: "20", RAY_SUBMIT: "9000"}, {RAY_GET: "300"}),
        ("0.35.0", {}, {names.STEP_TIMEOUT: "600"}),
    ],
)
def test_a_timeout_only_grows_from_the_one_in_force(version, env, steps):
    assert Story(RAY, version, env).crash("ray_timeout") == steps


def test_a_worker_timeout_is_first_let_pass():
    assert crashes(Story(f"-tp 2 {LIMITS}"), 3, "worker_timeout") == [{}, {names.STEP_TIMEOUT: "600"}, HALVED]


@pytest.mark.parametrize(("args", "version"), [("-tp 2", "0.9.1"), ("", "0.35.0")])
def test_no_step_timeout_is_set_where_vllm_ignores_it(args, version):
    assert crashes(Story(f"{args} {LIMITS}", version), 2, "worker_timeout") == [{}, HALVED]


def test_a_repeat_is_the_same_cause_within_a_day():
    story = Story(LIMITS)
    assert [story.crash("hang"), story.crash("nccl_error"), story.crash("hang", after=86400)] == [{}, {}, {}]
    assert story.crash("hang", after=86000) == HALVED


def test_a_multimodal_hang_gets_a_larger_batch_at_once_and_then_v0():
    story = Story("--max-model-len 4096 --max-num-batched-tokens 1024", "0.8.5", model=VISION, degrade="all")
    assert crashes(story, 2, "hang") == [{BATCH: 4096}, {USE_V1: "0"}]
    assert BATCH not in story.crash("gpu_oom")


@pytest.mark.parametrize(("version", "model"), [("0.16.0", VISION), ("0.15.0", TEXT)])
def test_other_hangs_get_no_larger_batch(version, model):
    assert Story(LIMITS, version, model=model).crash("hang") == {}


def test_v0_is_not_tried_on_the_release_that_asserts_v1():
    story = Story(LIMITS, "0.11.0", model=VISION)
    assert crashes(story, 3, "hang") == [{BATCH: 16384}, {BATCH: 32768}, {SEQUENCES: 32}]


SPECULATING = """--speculative-config '{"model": "https://me:hunter2@example.org/d", "num_speculative_tokens": 3}'"""


@pytest.mark.parametrize(
    ("cause", "hint", "version", "step"),
    [
        ("engine_bug", Hint.SPECULATION, "0.35.0", {"--speculative-config": None}),
        ("engine_bug", Hint.ASYNC_SCHEDULING, "0.35.0", {ASYNC: False}),
        ("engine_bug", Hint.ASYNC_SCHEDULING, "0.10.0", {}),
        ("cuda_fault", Hint.CUDA_GRAPH, "0.35.0", {EAGER: True}),
        ("engine_bug", Hint.MULTIMODAL_CACHE, "0.35.0", {names.MM_CACHE: 0}),
        ("multimodal_mismatch", Hint.MULTIMODAL_CACHE, "0.9.0", {names.NO_MM_CACHE: True}),
    ],
)
def test_a_repeated_fault_loses_the_feature_that_the_evidence_points_at(cause, hint, version, step):
    story = Story(SPECULATING, version, model=VISION)
    assert crashes(story, 2, cause, hint) == [{}, step]
    assert "hunter2" not in repr(story.history)


def test_a_cuda_fault_that_points_nowhere_loses_one_feature_at_a_time():
    taken = crashes(Story(SPECULATING), 5, "cuda_fault")
    assert taken == [{}, {"--speculative-config": None}, {ASYNC: False}, {EAGER: True}, {}]


def test_an_exception_that_points_nowhere_costs_no_feature():
    assert crashes(Story(SPECULATING), 3, "engine_bug") == [{}, {}, {}]


def test_nccl_at_start():
    story = Story("-tp 2", "0.10.2")
    taken = [story.fail_start("nccl_error") for _ in range(4)]
    assert taken == [{}, {names.NO_CUSTOM_ALL_REDUCE: True}, {names.NO_P2P: "1"}, {}]
    assert story.outcome == 75
    assert Story("-tp 2").fail_start("nccl_error", Hint.MULTICAST) == {names.NVLS: "0"}


def test_a_compile_error_bypasses_the_cache_and_then_the_compiler():
    story = Story()
    assert [story.fail_start("compile_error") for _ in range(3)] == [{names.NO_COMPILE_CACHE: "1"}, {EAGER: True}, {}]
    assert story.outcome == 78


@pytest.mark.parametrize(
    ("cause", "hints"),
    [
        ("gpu_busy", ()),
        ("port_in_use", ()),
        ("ray_cluster", ()),
        ("model_unavailable", (Hint.TRANSIENT,)),
        ("environment", (Hint.TRANSIENT,)),
    ],
)
def test_waits_are_bounded(cause, hints):
    story = Story()
    outcomes = [(story.fail_start(cause, *hints), story.outcome) for _ in range(MAX_WAITS + 1)]
    assert outcomes == [({}, "wait")] * MAX_WAITS + [({}, 75)]


def test_waits_are_bounded_when_vllm_serves_briefly_between_them_but_not_when_it_is_stable():
    brief, stable = Story(), Story()
    for _ in range(MAX_WAITS + 1):
        brief.crash("ray_cluster", after=30)
        stable.crash("ray_cluster", after=600)
    assert (brief.outcome, stable.outcome) == (75, "wait")


def test_waits_are_bounded_when_vllm_dies_before_vguard_sees_it_serve():
    story = Story()
    story.serve(seconds=3600)
    for _ in range(MAX_WAITS + 1):
        story.fail("ray_cluster", "serving")
    assert story.outcome == 75


def test_a_path_that_has_served_is_waited_for():
    story = Story()
    story.crash("engine_bug")
    story.fail_start("model_unavailable")
    assert story.outcome == "wait"


@pytest.mark.parametrize(
    ("gpus", "outcomes"),
    [((gpu(),), ["restart", 75]), ((gpu(), gpu(fault="lost", index=1)), [75]), ((), ["restart", 75])],
)
def test_hardware_gets_one_retry_unless_nvml_confirms_the_fault(gpus, outcomes):
    story = Story(gpus=gpus)
    assert [(story.crash("gpu_hardware"), story.outcome)[1] for _ in outcomes] == outcomes


@pytest.mark.parametrize("cause", ["disk_full", "shm_exhausted"])
def test_a_full_file_system_gets_one_retry(cause):
    story = Story()
    assert [(story.crash(cause), story.outcome) for _ in range(2)] == [({}, "restart"), ({}, 75)]


@pytest.mark.parametrize("cause", ["silent_death", "hang", "engine_bug", "disk_full"])
def test_a_start_gets_one_retry_in_each_run_of_vguard(cause):
    story = Story()
    for _ in range(2):
        assert [(story.fail_start(cause), story.outcome) for _ in range(2)] == [({}, "restart"), ({}, 75)]
        story.resume()


@pytest.mark.parametrize(
    "cause", ["invalid_args", "model_unsupported", "environment", "shm_exhausted", "multimodal_mismatch"]
)
def test_what_no_restart_can_help_is_78_unless_the_command_has_served(cause):
    story = Story()
    assert (story.fail_start(cause), story.outcome) == ({}, 78)
    story.serve()
    assert [(story.fail_start(cause), story.outcome) for _ in range(2)] == [({}, "restart"), ({}, 75)]


@pytest.mark.parametrize("cause", Cause)
@pytest.mark.parametrize("hints", [(), (Hint.WEIGHTS,)])
@pytest.mark.parametrize("phase", ["startup", "serving"])
def test_one_log_never_ends_a_command_that_has_served(cause, hints, phase):
    story = Story(degrade="off")
    story.serve()
    story.fail(cause, phase, hints)
    assert story.plan.action != "give_up"


def test_a_missing_model_is_78():
    story = Story()
    assert (story.fail_start("model_unavailable"), story.outcome) == ({}, 78)


@pytest.mark.parametrize("cause", ["invalid_args", "environment", "model_unavailable", "none"])
def test_settings_that_were_serving_are_started_again(cause):
    story = Story()
    assert (story.crash(cause), story.outcome) == ({}, "restart")


def test_a_batch_is_raised_above_the_multimodal_item():
    assert Story(LIMITS, model=VISION).fail_start("multimodal_mismatch", item_tokens=4096) == {BATCH: 4352}


@pytest.mark.parametrize(
    ("version", "given", "new", "proposal"),
    [
        ("0.8.1", "image=4,video=1", {"image": 3, "video": 1}, "image=3,video=1"),
        ("0.35.0", """'{"image": {"count": 4, "width": 9}}'""", {"image": {"count": 3, "width": 9}}, '"count": 3'),
    ],
)
def test_the_item_count_is_proposed_or_with_degrade_all_applied(version, given, new, proposal):
    found = {"items_found": 3, "item_modality": "image"}
    story = Story(f"{MM_LIMIT} {given}", version)
    assert (story.fail_start("multimodal_mismatch", **found), story.outcome) == ({}, 78)
    assert proposal in story.plan.reason
    story = Story(f"{MM_LIMIT} {given}", version, degrade="all")
    assert story.fail_start("multimodal_mismatch", **found) == {MM_LIMIT: new}


def test_degrade_off_changes_nothing_and_says_what_would_help():
    story = Story(LIMITS, degrade="off")
    assert (story.crash("gpu_oom"), story.outcome) == ({}, "restart")
    assert "--gpu-memory-utilization 0.9 --max-num-seqs 32 --max-num-batched-tokens 2048" in story.plan.reason
    assert "--degrade safe" in story.plan.reason


def test_an_opaque_launch_gets_variables_only():
    story = Story(opaque=True, version=None)
    assert set(story.crash("ray_timeout")) == {RAY_GET, RAY_SUBMIT}
    assert story.crash("gpu_oom") == {}
    assert "cannot see vLLM's arguments" in story.plan.reason
    assert "--gpu-memory-utilization" in story.plan.reason
    assert crashes(story, 2, "nccl_error") == [{}, {names.NO_P2P: "1"}]


@pytest.mark.parametrize("rank", ["--node-rank 0", "--node-rank 1 --headless"])
def test_a_rank_never_degrades_alone_and_says_what_to_set_on_all(rank):
    story = Story(f"-tp 2 --nnodes 2 {rank} {LIMITS} --max-model-len auto", degrade="all")
    assert (story.crash("gpu_oom", max_model_len=4096), story.outcome) == ({}, "restart")
    assert story.history.changes == ()
    assert "on every one of them" in story.plan.reason
    assert "--max-num-seqs 32" in story.plan.reason
    assert [(story.fail_start("silent_death"), story.outcome) for _ in range(3)] == [({}, "restart")] * 3
    assert (story.fail_start("nccl_error", Hint.MULTICAST), story.outcome) == ({}, "restart")
    assert "NCCL_NVLS_ENABLE=0" in story.plan.reason


def test_another_ranks_failure_counts_towards_nothing():
    story = Story("-tp 2 --nnodes 2")
    before = story.history
    story.fail_start("silent_death", Hint.PEER_LOST)
    assert (story.outcome, story.history) == ("restart", before)


UNFUSED = {"pass_config": {"fuse_allreduce_rms": False}}


@pytest.mark.parametrize(
    ("args", "version", "env", "more"),
    [
        ("", "0.10.2", {names.SYMM_MEM: "1"}, {names.SYMM_MEM: "0"}),
        ("", "0.15.1", {}, {names.SYMM_MEM: "0"}),
        ("", "0.28.0", {names.SYMM_MEM: "0"}, {names.COMPILATION: UNFUSED}),
        ("--enforce-eager", "0.35.0", {}, {names.SYMM_MEM: "0", names.FLASHINFER: "0"}),
        ("", None, {}, {names.SYMM_MEM: "0", names.FLASHINFER: "0"}),
        (
            "-cc.mode 3",
            "0.36.0",
            {names.FLASHINFER_PCIE: "1", names.SYMM_MEM: "0"},
            {names.FLASHINFER: "0", names.FLASHINFER_PCIE: "0", names.COMPILATION: {"mode": 3, **UNFUSED}},
        ),
    ],
)
def test_every_way_around_nccls_all_reduce_is_turned_off(args, version, env, more):
    story = Story(f"-tp 2 {args}", version, env)
    assert crashes(story, 2, "nccl_error")[1] == {names.NO_CUSTOM_ALL_REDUCE: True, **more}
    assert story.resume() is None


@pytest.mark.parametrize(
    ("version", "private", "reaches"), [("0.16.0", False, False), ("0.16.0", True, True), ("0.17.0", False, True)]
)
def test_nccl_variables_are_set_only_where_they_reach_rays_workers(version, private, reaches):
    story = Story(RAY, version, private_ray=private)
    crashes(story, 4, "nccl_error", Hint.MULTICAST)
    assert (names.NVLS in story.degraded, names.NO_P2P in story.degraded) == (reaches, reaches)


def test_the_metrics_of_speculation_go_with_it():
    story = Story(f"{SPECULATING} {names.SPECULATION_METRICS} summary")
    assert crashes(story, 2, "cuda_fault")[1] == {"--speculative-config": None, names.SPECULATION_METRICS: "none"}


def test_a_newer_release_gets_the_timeout_that_the_newest_known_one_reads():
    assert Story(RAY, "0.36.0").crash("ray_timeout") == {names.STEP_TIMEOUT: "600"}


@pytest.mark.parametrize("error", ["Ninja build failed. Ninja output:", "Error building extension 'fused_moe'"])
def test_a_kernel_that_cannot_be_built_gets_no_remedy_for_torch_compile(error):
    diagnosis = scan(STARTING, failed_start(f"RuntimeError: {error}", "flashinfer/jit/core.py:build")).diagnose()
    story = Story()
    assert diagnosis.cause is Cause.COMPILE_ERROR
    assert (story.fail_start(diagnosis.cause, *diagnosis.hints), story.outcome) == ({}, 78)


@pytest.mark.parametrize("version", ["0.8.1", "0.36.0"])
def test_corrupt_output_that_repeats_turns_off_one_suspect_after_another(version):
    flag = "--speculative-model" if version == "0.8.1" else "--speculative-config"
    story = Story(f"""{flag} '{{"method": "ngram"}}'""", version)
    steps = [story.crash("corrupt_output") for _ in range(5)]
    assert steps == [{}, {flag: None}, {"--enable-prefix-caching": False}, {"--enforce-eager": True}, {}]
