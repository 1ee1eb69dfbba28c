"""What vLLM does where the launch leaves it the choice. Pure."""

import re
from collections.abc import Sequence
from typing import Literal

from vguard.core.gpu import Gpu
from vguard.core.launch import Launch
from vguard.releases import features

Backend = Literal["uni", "mp", "ray", "external_launcher"]
_BACKENDS: tuple[Backend, ...] = ("uni", "mp", "ray", "external_launcher")

RAY_GET_TIMEOUT = "RAY_CGRAPH_get_timeout"
RAY_SUBMIT_TIMEOUT = "RAY_CGRAPH_submit_timeout"
MODEL = "Qwen/Qwen3-0.6B"  # see features.SERVES_A_DEFAULT_MODEL
SPECULATION_FLAGS = (
    "--speculative-config",
    "--spec-method",
    "--spec-model",
    "--spec-tokens",
    "--speculative-model",
    "--num-speculative-tokens",
)
_GIB = 2**30


def _count(launch: Launch, flag: str) -> int:
    return max(1, launch.integer(flag) or 1)


def runs_v0(launch: Launch) -> bool:
    """Whether the launch selects the V0 engine. vLLM may also fall back to it unasked."""
    return features.V0_ENGINE.holds_for(launch.version) and launch.integer("VLLM_USE_V1") == 0


def default_batch(launch: Launch, gpus: Sequence[Gpu] | None) -> tuple[int, int]:
    """--max-num-batched-tokens and --max-num-seqs in force: each as given, else what vLLM picks for the first GPU."""
    version = launch.version
    tokens, sequences = _batch_for_gpu(launch, gpus[0] if gpus else None)
    if launch.text("--performance-mode") == "throughput":
        tokens, sequences = 2 * tokens, 2 * sequences
    given_tokens, given_sequences = launch.integer("--max-num-batched-tokens"), launch.integer("--max-num-seqs")
    sequences = given_sequences or sequences
    length = launch.integer("--max-model-len") or -1
    if length > 0 and chunked_prefill(launch) is False:
        tokens = max(tokens, length)
    if length > 0 and features.BATCH_DEFAULTS_FIT_EACH_OTHER.holds_for(version):
        tokens = min(tokens, sequences * length)
    tokens = given_tokens or tokens
    if not given_sequences and cuts_default_sequences(launch):
        sequences = min(sequences, tokens)
    return tokens, sequences


def cuts_default_sequences(launch: Launch) -> bool:
    return features.DEFAULT_SEQUENCES_FIT_THE_TOKENS.holds_for(launch.version) and not runs_v0(launch)


def _batch_for_gpu(launch: Launch, gpu: Gpu | None) -> tuple[int, int]:
    version = launch.version
    name, total = (gpu.name.lower(), gpu.total or 0) if gpu else ("", 0)
    if runs_v0(launch):
        return 2048, 256
    if features.HUGE_GPUS_GET_LARGER_BATCHES.holds_for(version) and total >= 160 * _GIB:
        return 16384, 1024
    if not features.LARGE_GPU_IS_TOLD_BY_MEMORY.holds_for(version):
        large = "h100" in name or "h200" in name
    else:
        small_a100 = "a100" in name and features.A100_GETS_SMALL_BATCHES.holds_for(version)
        small_gb10 = "gb10" in name and features.GB10_GETS_SMALL_BATCHES.holds_for(version)
        large = total >= 70 * _GIB and not (small_a100 or small_gb10)
    if large:
        return 8192, 1024
    return 2048, 256 if features.SMALL_GPUS_RUN_FEWER_SEQUENCES.holds_for(version) else 1024


def extensible_kv_cache(launch: Launch) -> bool:
    """Whether the KV cache is sized from memory measured after warm-up. A few KV connectors also turn that off."""
    if not features.EXTENSIBLE_KV_CACHE.holds_for(launch.version):
        return False
    asked = launch.switch("--enable-extensible-kv-cache")
    if asked is not None:
        return asked
    fixed = any(launch.get(flag) is not None for flag in ("--kv-cache-memory-bytes", "--num-gpu-blocks-override"))
    return not fixed and not launch.switch("--enable-elastic-ep")


def utilization(launch: Launch) -> float:
    given = launch.number("--gpu-memory-utilization")
    if given is not None:
        return given
    if extensible_kv_cache(launch):
        return 1.0
    return 0.92 if features.HIGHER_DEFAULT_UTILIZATION.holds_for(launch.version) else 0.9


def has_unified_memory(gpus: Sequence[Gpu]) -> bool:
    """Whether the GPU's memory is the host's, as on DGX Spark and Jetson. NVML shows that only by the name."""
    return any(re.search(r"\b(gb10|orin|thor)\b", gpu.name.lower()) for gpu in gpus)


def draft_tokens(launch: Launch) -> int:
    config = launch.get("--speculative-config")
    count = config.get("num_speculative_tokens") if isinstance(config, dict) else None
    count = count or launch.integer("--spec-tokens") or launch.integer("--num-speculative-tokens")
    return max(count, 0) if isinstance(count, int) else 0


def told_to_pool(launch: Launch) -> bool:
    """Whether the flags make this an embedding, reranking or classifying model."""
    return (
        launch.text("--runner") == "pooling"
        or launch.text("--convert") not in (None, "auto", "none")
        or launch.text("--task") not in (None, "auto", "generate")
    )


def rust_frontend(launch: Launch) -> bool | None:
    """Whether the HTTP server is vLLM's Rust one. None if vLLM will decide by the model and a trial run."""
    asked = launch.env.get("VLLM_USE_RUST_FRONTEND", "0").strip().lower()
    if asked != "auto" or not features.RUST_FRONTEND_MAY_BE_AUTO.holds_for(launch.version):
        return asked not in ("", "0", "false")
    needs_python = launch.text("--runner") == "pooling" or any(name.startswith("SAGEMAKER_") for name in launch.env)
    return False if needs_python else None


def chunked_prefill(launch: Launch) -> bool | None:
    """For a generative decoder. None if it depends on which engine vLLM picks, or on the model."""
    version = launch.version
    asked = launch.switch("--enable-chunked-prefill")
    if asked:
        return True
    pooling = told_to_pool(launch)
    if features.V1_CAN_RUN_UNCHUNKED.holds_for(version) or runs_v0(launch):
        if asked is False:
            return False
        return None if pooling or runs_v0(launch) else True
    # V1 overrides the switch, but vLLM may fall back to V0, which obeys it.
    surely_v1 = not features.V0_ENGINE.holds_for(version) or launch.integer("VLLM_USE_V1") == 1
    return None if pooling or (asked is False and not surely_v1) else True


def world_size(launch: Launch) -> int:
    """The workers of one engine."""
    size = _count(launch, "--tensor-parallel-size") * _count(launch, "--pipeline-parallel-size")
    return size * _count(launch, "--prefill-context-parallel-size")


def backend(launch: Launch, gpu_count: int | None) -> Backend | None:
    """The executor. None for a custom one, or if the choice depends on something that we cannot see."""
    given = launch.text("--distributed-executor-backend")
    if launch.opaque or given:
        return next((name for name in _BACKENDS if name == given), None)
    version = launch.version
    workers = world_size(launch)
    counts_all = features.BACKEND_CHOICE_COUNTS_ALL_ENGINES.holds_for(version)
    engines = _count(launch, "--data-parallel-size") if counts_all else 1
    if workers * engines == 1:
        return "uni"
    if _count(launch, "--nnodes") > 1:
        return "mp"
    if launch.text("--data-parallel-backend") == "ray":
        return "ray"
    if features.TURNS_TO_RAY_WHEN_SHORT_OF_GPUS.holds_for(version):
        if not gpu_count:
            return None
        return "ray" if gpu_count < workers else "mp"
    return "mp"


def uses_ray(launch: Launch, gpu_count: int | None) -> bool:
    return backend(launch, gpu_count) == "ray" or launch.text("--data-parallel-backend") == "ray"


def uses_compiled_graph(launch: Launch, gpu_count: int | None) -> bool:
    version = launch.version
    if not features.RAY_COMPILED_GRAPH.holds_for(version) or backend(launch, gpu_count) != "ray":
        return False
    if runs_v0(launch):
        return bool(launch.integer("VLLM_USE_RAY_COMPILED_DAG"))
    message_queues = launch.integer("VLLM_USE_RAY_V2_EXECUTOR_BACKEND")
    if not features.RAY_MESSAGE_QUEUES.holds_for(version):
        return True
    if message_queues is None:
        return not features.RAY_MESSAGE_QUEUES_BY_DEFAULT.holds_for(version)
    return not message_queues


def ray_timeouts(launch: Launch) -> dict[str, int | None]:
    """Seconds in force for a compiled graph; None where Ray cannot parse the value."""
    unset = {
        RAY_GET_TIMEOUT: 300 if features.SETS_RAY_GET_TIMEOUT.holds_for(launch.version) else 10,
        RAY_SUBMIT_TIMEOUT: 10,
    }
    return {name: launch.integer(name) if launch.get(name) is not None else value for name, value in unset.items()}


STEP_TIMEOUT = 300  # VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS in envs.py
READY_TIMEOUT = 600  # VLLM_ENGINE_READY_TIMEOUT_S in envs.py


def step_timeout(launch: Launch) -> float:
    """How long vLLM, or Ray for it, waits for one step. Where there is no limit, the later default of 300 s."""
    has_variable = features.STEP_TIMEOUT_VARIABLE.holds_for(launch.version)
    seconds = launch.integer("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS") if has_variable else None
    # With no count of GPUs, an old release that was not told its executor may yet pick Ray.
    if uses_compiled_graph(launch, None) or (backend(launch, None) is None and launch.get(RAY_GET_TIMEOUT)):
        seconds = ray_timeouts(launch)[RAY_GET_TIMEOUT]
    return float(seconds if seconds and seconds > 0 else STEP_TIMEOUT)


def local_engines(launch: Launch) -> int:
    """The data-parallel engines that this command starts on this node."""
    local = launch.integer("--data-parallel-size-local")
    if launch.switch("--data-parallel-external-lb") or launch.get("--data-parallel-rank") is not None:
        return 1
    if local is not None:
        return max(0, local)
    return max(1, _count(launch, "--data-parallel-size") // _count(launch, "--nnodes"))


def most_engines_or_servers(launch: Launch) -> int:
    """The data-parallel engines or the API servers, whichever are more."""
    return max(launch.integer(name) or 1 for name in ("--data-parallel-size", "--api-server-count", "VLLM_DP_SIZE"))


def local_gpus_needed(launch: Launch) -> int:
    """The GPUs of this node that the launch takes. Ray may place some of them on other nodes instead."""
    workers = world_size(launch)
    nodes = _count(launch, "--nnodes")
    nodes_an_engine = max(1, nodes // _count(launch, "--data-parallel-size"))
    return local_engines(launch) * max(1, workers // nodes_an_engine)


def is_multi_node(launch: Launch) -> bool:
    """Whether this is one of several commands whose settings must agree. With Ray one command runs them all."""
    if _count(launch, "--nnodes") > 1 or launch.switch("--headless"):
        return True
    if launch.text("--distributed-executor-backend") == "external_launcher":
        return True
    ray = launch.text("--data-parallel-backend") == "ray"
    return not ray and local_engines(launch) < _count(launch, "--data-parallel-size")


def assured_utilization(launch: Launch) -> float:
    """The least that the default --gpu-memory-utilization can be, since vLLM may drop the extensible cache itself."""
    return 0.92 if features.HIGHER_DEFAULT_UTILIZATION.holds_for(launch.version) else 0.9


def queue_sizes(launch: Launch) -> tuple[int, int]:
    """The bytes of /dev/shm for the queue from an engine to its workers, and for each worker's reply queue."""
    chunk = max(launch.integer("VLLM_MQ_MAX_CHUNK_BYTES_MB") or 16, 1)
    to_workers = 10 * chunk if features.ENGINE_QUEUE_SIZE_VARIABLE.holds_for(launch.version) else 100
    replies = 240 if features.LARGER_REPLY_QUEUES.holds_for(launch.version) else 100
    return to_workers * 2**20, replies * 2**20
