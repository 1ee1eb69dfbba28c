import pytest

from tests.preflight import GIB, LLAMA_8B, MIB, found, gpus, severity
from vguard.core.facts import VllmSupport

RAY = "-tp 2 --distributed-executor-backend ray"
GET, SUBMIT = "RAY_CGRAPH_get_timeout", "RAY_CGRAPH_submit_timeout"


@pytest.mark.parametrize(
    ("version", "env", "raised"),
    [
        ("0.8.1", {}, {GET, SUBMIT}),
        ("0.9.0", {}, {GET, SUBMIT}),
        ("0.9.0", {GET: "600"}, {SUBMIT}),
        ("0.9.0", {GET: "300", SUBMIT: "300"}, set()),
        ("0.9.0", {GET: "-1", SUBMIT: "-1"}, set()),
        ("0.9.2", {}, set()),
        ("0.9.2", {GET: "60"}, {GET, SUBMIT}),
        ("0.20.0", {SUBMIT: "5"}, {SUBMIT}),
        ("0.30.0", {GET: "60"}, set()),
        ("0.30.0", {GET: "60", "VLLM_USE_RAY_V2_EXECUTOR_BACKEND": "0"}, {GET, SUBMIT}),
    ],
)
def test_short_ray_timeouts_are_raised(version, env, raised):
    changes = [change for finding in found("ray-timeout", RAY, version, env) for change in finding.changes]
    assert {change.name: change.new for change in changes} == dict.fromkeys(raised, "300")


@pytest.mark.parametrize(
    ("args", "version", "env", "expected"),
    [
        (RAY, "0.9.0", {}, "fix"),
        (RAY, "0.10.2", {GET: "300.0"}, "error"),
        (RAY, "0.10.2", {SUBMIT: ""}, "error"),
        (RAY, None, {GET: "5m"}, "warning"),
        (RAY, None, {}, "warning"),
        (RAY, "0.99.0", {}, None),
        (RAY, "0.35.0", {}, None),
        (RAY, "0.35.0", {GET: "5"}, "note"),
        ("-tp 2", "0.9.0", {GET: "300.0"}, "note"),
        (RAY, "0.10.2", {GET.upper(): "600"}, "note"),
    ],
)
def test_ray_timeout(args, version, env, expected):
    assert severity("ray-timeout", args, version, env) == expected


def test_an_old_vllm_that_turns_to_ray_by_itself_gets_the_timeouts():
    assert severity("ray-timeout", "-tp 4", "0.9.0", **gpus(2)) == "fix"
    assert severity("ray-timeout", "-tp 2", "0.9.0", **gpus(2)) is None


@pytest.mark.parametrize(
    ("args", "support", "expected"),
    [
        (RAY, VllmSupport(ray=False, torch=True), "error"),
        (RAY, VllmSupport(ray=False, torch=False), "warning"),
        (RAY, VllmSupport(ray=True, torch=True), None),
        (RAY, VllmSupport(), None),
        ("-tp 2", VllmSupport(ray=False, torch=True), None),
    ],
)
def test_ray_missing(args, support, expected):
    assert severity("ray-missing", args, support=support) == expected


def test_a_launch_that_spans_ray_nodes_is_only_noted():
    assert severity("ray-cluster", f"{RAY} -pp 8", **gpus(8)) == "note"
    assert severity("ray-cluster", RAY, **gpus(8)) is None


def test_dockers_default_shm_is_refused_with_the_size_and_how_to_set_it():
    (finding,) = found("shm-size", "-tp 2", shm_free=64 * MIB, shm_total=64 * MIB)
    assert finding.severity == "error"
    assert all(figure in finding.message for figure in ("64 MiB", "240 MiB", "664 MiB"))
    assert all(words in finding.remedy for words in ("--shm-size=2g", "medium: Memory", "sizeLimit: 2Gi"))


@pytest.mark.parametrize(
    ("version", "sums"), [("0.9.0", (324, 524, 924)), ("0.11.0", (384, 584, 984)), ("0.35.0", (664, 1144, 2104))]
)
def test_the_need_is_the_sum_of_the_queues(version, sums):
    for tensor, need in zip((2, 4, 8), sums, strict=True):
        assert severity("shm-size", f"-tp {tensor}", version, shm_free=need * MIB) is None
        assert severity("shm-size", f"-tp {tensor}", version, shm_free=need * MIB - 1) == "warning"


@pytest.mark.parametrize(
    ("args", "version", "free", "more", "expected"),
    [
        ("", "0.35.0", 1, {}, None),
        ("-tp 2", "0.27.0", 239, {}, "error"),
        ("-tp 2", "0.35.0", 256, {}, "warning"),
        ("-tp 2", "0.26.0", 64, {}, "warning"),
        ("-tp 2", None, 64, {}, "warning"),
        ("-tp 2", "0.99.0", 64, {}, "warning"),
        ("-tp 2", "0.35.0", 64, {"platform": "tpu"}, "warning"),
        ("-tp 2", "0.35.0", 256, {"env": {"VLLM_MQ_MAX_CHUNK_BYTES_MB": "32"}}, "error"),
        ("--distributed-executor-backend mp", "0.35.0", 64, {}, "error"),
        (RAY, "0.35.0", 64, {}, "warning"),  # the workers may all be on other nodes
        (RAY, "0.9.0", 64, {}, "warning"),
        ("-tp 2 --distributed-executor-backend external_launcher", "0.35.0", 64, {}, None),
        ("-tp 2 --nnodes 2", "0.35.0", 208, {}, None),
        ("-tp 2 --nnodes 2", "0.35.0", 64, {}, "error"),
        ("-tp 2 --nnodes 2 --node-rank 1 --headless", "0.35.0", 64, {}, None),
        ("-tp 2 -dp 2 -dpl 0", "0.35.0", 64, {}, None),
        ("--mm-processor-cache-type shm", "0.35.0", 4095, {}, "warning"),
        ("--mm-processor-cache-type shm --mm-processor-cache-gb 1", "0.35.0", 1024, {}, None),
        ("--mm-processor-cache-type shm", "0.35.0", 64, {"config": LLAMA_8B}, None),
        ("", "0.35.0", 64, {"platform": "cpu"}, "warning"),
        ("", "0.35.0", 64, {"platform": "cpu", "env": {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}}, None),
    ],
)
def test_shm_size(args, version, free, more, expected):
    assert severity("shm-size", args, version, shm_free=free * MIB, **more) == expected


def test_a_large_shm_that_is_full_points_at_leftovers():
    (finding,) = found("shm-size", "-tp 2", shm_free=MIB, shm_total=8 * GIB)
    assert finding.remedy.startswith("Remove what earlier processes left")


def test_an_unknown_shm_is_a_note():
    assert severity("shm-size", "-tp 2") == "note"
