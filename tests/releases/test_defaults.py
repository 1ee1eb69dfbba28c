import pytest

from vguard.core.gpu import Gpu
from vguard.core.launch import Change, Endpoint
from vguard.core.version import parse_version
from vguard.launch.endpoint import endpoint, instance_name
from vguard.launch.read import read_command, read_serve
from vguard.releases import defaults
from vguard.releases.known import NEWEST

RAY = "-tp 2 --distributed-executor-backend ray"


def read(version, text=""):
    """Words in capitals are variables."""
    env = dict(word.split("=") for word in text.split() if word.startswith(("VLLM_", "RAY_")))
    words = [word for word in text.split() if not word.startswith(("VLLM_", "RAY_"))]
    return read_serve("vllm", ["m", *words], env, parse_version(version))


@pytest.mark.parametrize(
    ("version", "words", "gpu", "gib", "expected"),
    [
        ("0.8.1", "", "NVIDIA L4", 22, (2048, 1024)),
        ("0.8.4", "", "NVIDIA L4", 22, (2048, 256)),
        ("0.8.4", "", "NVIDIA H100", 79, (8192, 1024)),
        ("0.8.5", "", "NVIDIA A100", 79, (8192, 1024)),
        ("0.9.0", "", "NVIDIA A100", 79, (2048, 256)),
        ("0.9.0", "VLLM_USE_V1=0", "NVIDIA H100", 79, (2048, 256)),
        ("0.27", "", "NVIDIA B200", 179, (8192, 1024)),
        ("0.28", "", "NVIDIA B200", 179, (16384, 1024)),
        ("0.35", "", "NVIDIA GB10", 119, (2048, 256)),
        ("0.35", "--performance-mode throughput", "NVIDIA H100", 79, (16384, 2048)),
        ("0.35", "--max-num-seqs 2 --max-model-len 512", "NVIDIA H100", 79, (1024, 2)),
        ("0.35", "--no-enable-chunked-prefill --max-model-len 32k", "NVIDIA H100", 79, (32000, 1024)),
        ("0.35", "--max-num-batched-tokens 512", "NVIDIA H100", 79, (512, 512)),
        ("0.10.0", "--max-num-batched-tokens 512", "NVIDIA H100", 79, (512, 1024)),
    ],
)
def test_batch(version, words, gpu, gib, expected):
    assert defaults.default_batch(read(version, words), [Gpu(0, "GPU-0", gpu, total=gib * 2**30)]) == expected


@pytest.mark.parametrize(
    ("function", "version", "words", "expected"),
    [
        (defaults.utilization, "0.19", "", 0.9),
        (defaults.utilization, "0.33", "", 0.92),
        (defaults.utilization, "0.34", "", 1.0),
        (defaults.utilization, "0.35", "--kv-cache-memory-bytes 1G", 0.92),
        (defaults.utilization, "0.35", "--disable-extensible-kv-cache", 0.92),
        (defaults.utilization, "0.35", "--device-memory-utilization 0.5", 0.5),
        (defaults.chunked_prefill, "0.35", "", True),
        (defaults.chunked_prefill, "0.35", "--runner pooling", None),
        (defaults.chunked_prefill, "0.11.1", "--no-enable-chunked-prefill", False),
        (defaults.chunked_prefill, "0.11.0", "--no-enable-chunked-prefill", True),
        (defaults.chunked_prefill, "0.9.2", "--no-enable-chunked-prefill", None),
        (defaults.chunked_prefill, "0.9.2", "--no-enable-chunked-prefill VLLM_USE_V1=1", True),
        (defaults.chunked_prefill, "0.9.2", "--no-enable-chunked-prefill VLLM_USE_V1=0", False),
        (defaults.chunked_prefill, "0.9.2", "VLLM_USE_V1=0", None),
        (defaults.step_timeout, "0.35", "", 300),
        (defaults.step_timeout, "0.35", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=900", 900),
        (defaults.step_timeout, "0.35", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=soon", 300),
        (defaults.step_timeout, "0.35", f"{RAY} RAY_CGRAPH_get_timeout=900", 300),
        (defaults.step_timeout, "0.12", f"{RAY} RAY_CGRAPH_get_timeout=900", 900),
        (defaults.step_timeout, "0.9.0", "-tp 16 RAY_CGRAPH_get_timeout=900", 900),
        (defaults.world_size, "0.35", "-tp 2 -pp 3 -pcp 2 -dp 4", 12),
        (defaults.local_gpus_needed, "0.35", "-tp 2 -dp 4", 8),
        (defaults.local_gpus_needed, "0.35", "-tp 2 -dp 4 -dpl 1", 2),
        (defaults.local_gpus_needed, "0.35", "-dp 4 -dpl 0", 0),
        (defaults.local_gpus_needed, "0.35", "-tp 2 -dp 4 --data-parallel-rank 0", 2),
        (defaults.local_gpus_needed, "0.35", "-tp 8 -pp 2 --nnodes 2", 8),
        (defaults.local_gpus_needed, "0.35", "-tp 2 -dp 8 --nnodes 2", 8),
        (defaults.local_gpus_needed, "0.35", "-tp 8 -dp 2 --nnodes 4", 4),
        (defaults.is_multi_node, "0.35", "-tp 2 -dp 4", False),
        (defaults.is_multi_node, "0.35", "-dp 4 -dpl 2", True),
        (defaults.is_multi_node, "0.35", "-dp 4 -dpl 2 -dpb ray", False),
        (defaults.is_multi_node, "0.35", "-tp 2 --nnodes 2", True),
        (defaults.is_multi_node, "0.35", "--headless", True),
    ],
)
def test_values_in_force(function, version, words, expected):
    assert function(read(version, words)) == expected


@pytest.mark.parametrize(
    ("version", "words", "gpus", "backend", "compiled_graph"),
    [
        ("0.35", "", 8, "uni", False),
        ("0.35", "-tp 16", 8, "mp", False),
        ("0.35", "-dp 2", 8, "mp", False),
        ("0.35", "-dp 2 -dpb ray", 8, "ray", False),
        ("0.35", "--distributed-executor-backend my.Executor", 8, None, False),
        ("0.11.0", "-tp 16", 8, "ray", True),
        ("0.11.0", "-tp 8", 8, "mp", False),
        ("0.11.0", "-tp 8", None, None, False),
        ("0.9.0", f"{RAY} VLLM_USE_V1=0", 2, "ray", False),
        ("0.20", RAY, 2, "ray", True),
        ("0.20", f"{RAY} VLLM_USE_RAY_V2_EXECUTOR_BACKEND=1", 2, "ray", False),
        ("0.21", RAY, 2, "ray", False),
        ("0.32", f"{RAY} VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0", 2, "ray", True),
        ("0.33", f"{RAY} VLLM_USE_RAY_V2_EXECUTOR_BACKEND=0", 2, "ray", False),
    ],
)
def test_executor(version, words, gpus, backend, compiled_graph):
    launch = read(version, words)
    assert defaults.backend(launch, gpus) == backend
    assert defaults.uses_ray(launch, gpus) == (backend == "ray")
    assert defaults.uses_compiled_graph(launch, gpus) == compiled_graph


def test_ray_timeouts():
    assert list(defaults.ray_timeouts(read("0.9.1")).values()) == [10, 10]
    assert list(defaults.ray_timeouts(read("0.9.2")).values()) == [300, 10]
    launch = read("0.9.2", "RAY_CGRAPH_get_timeout=300.0 RAY_CGRAPH_submit_timeout=")
    assert list(defaults.ray_timeouts(launch).values()) == [None, None]
    launch = launch.with_changes([Change(defaults.RAY_GET_TIMEOUT, None, 600, "test")])
    assert defaults.ray_timeouts(launch)[defaults.RAY_GET_TIMEOUT] == 600


@pytest.mark.parametrize(
    ("version", "words", "expected"),
    [
        ("0.35", "", Endpoint()),
        ("0.35", "--host ::1 --port 9", Endpoint(host="::1", port=9)),
        ("0.35", "--uds /s", Endpoint(uds="/s")),
        ("0.35", "--ssl-certfile c", Endpoint(tls=True)),
        ("0.35", "--ssl-cert-reqs 2", Endpoint()),
        (
            "0.35",
            "--ssl-certfile c --ssl-cert-reqs 2",
            Endpoint(tls=True, unprobeable="it demands a client certificate"),
        ),
        ("0.35", "--headless", Endpoint(listens=False, unprobeable="it is headless")),
        ("0.35", "--api-server-count 0", Endpoint(listens=False, unprobeable="it is headless")),
        ("0.35", "--grpc", Endpoint(unprobeable="it serves gRPC")),
        ("0.35", "--port 0", Endpoint(port=0, unprobeable="it picks its own port")),
        ("0.35", "VLLM_API_KEY=c", Endpoint(api_keys=("c",))),
        ("0.35", "--api-key a b VLLM_API_KEY=c", Endpoint(api_keys=("a", "b"))),
        ("0.8.2", "--api-key a VLLM_API_KEY=c", Endpoint(api_keys=("c",))),
    ],
)
def test_endpoint(version, words, expected):
    assert endpoint(read(version, words)) == expected


def test_the_module_form_ignores_headless():
    command = ["python", "-m", "vllm.entrypoints.openai.api_server", "--headless"]
    assert endpoint(read_command(command, {}, NEWEST)) == Endpoint()


def test_launches_that_can_run_side_by_side_have_different_names():
    launches = [
        *("", "--port 8001", "--host 10.0.0.1", "--host 10.0.0.2", "--uds /a/v.sock", "--uds /b/v.sock"),
        *("--headless -r 1", "--headless -r 2", "--headless -r 1 --master-port 5"),
    ]
    names = [instance_name(read("0.35", words)) for words in launches]
    assert names[:3] == ["8000", "8001", "10.0.0.1-8000"]
    assert len(set(names)) == len(names)
    assert instance_name(read("0.35", "--host 0.0.0.0 -tp 2")) == "8000"


@pytest.mark.parametrize(
    ("version", "words", "expected"),
    [
        ("0.36", "", False),
        ("0.36", "VLLM_USE_RUST_FRONTEND=1 --runner pooling", True),
        ("0.36", "VLLM_USE_RUST_FRONTEND=Auto", None),
        ("0.36", "VLLM_USE_RUST_FRONTEND=auto --runner pooling", False),
    ],
)
def test_the_front_end_is_unknown_where_vllm_chooses_it_by_the_model(version, words, expected):
    assert defaults.rust_frontend(read(version, words)) is expected


def test_auto_picks_the_python_front_end_on_sagemaker():
    env = {"VLLM_USE_RUST_FRONTEND": "auto", "SAGEMAKER_PORT": "1"}
    assert defaults.rust_frontend(read_command(["vllm", "serve", "m"], env, NEWEST)) is False
