"""The rule on /dev/shm, which holds the queues between an engine and its workers."""

import math

from vguard.core.facts import Facts
from vguard.core.launch import Launch
from vguard.core.text import size
from vguard.preflight.rule import Findings, degree, failure, gpu_count, note, rule, warning
from vguard.releases import defaults, features
from vguard.releases.known import is_known

MIB, GIB = 2**20, 2**30
_GROUP_QUEUE = 24 * MIB
_NCCL_SEGMENT = 32 * MIB


@rule(
    "shm-size",
    "`/dev/shm` is too small for the queues between the engine and its workers.",
    error=f"One queue cannot fit, on the mp backend from {features.CHECKS_FREE_SHM.since}.",
    warning="The free space is below the sum of the queues, the multimodal cache and the tensor arena.",
    note="The launch needs `/dev/shm`, and its size is unknown.",
)
def shm_size(launch: Launch, facts: Facts) -> Findings:
    backend = defaults.backend(launch, gpu_count(facts))
    if backend is None and not launch.opaque and not launch.get("--distributed-executor-backend"):
        backend = "mp"  # an old vLLM's choice, unless this node is short of GPUs
    workers, queues = _queues(launch, facts, backend)
    need = sum(count * each for count, each in queues) + _extras(launch, facts, workers)
    if not need:
        return
    if facts.shm_free is None:
        yield note(f"/dev/shm was not checked: its size is unknown. This launch needs {size(need)} of it.")
        return
    largest = max((each for count, each in queues if count), default=0)
    if facts.shm_free >= need:
        return
    # NCCL's own segments cannot be computed, so the advice leaves room for several on each rank.
    advised = 2 ** max(0, math.ceil(math.log2((need + workers * 8 * _NCCL_SEGMENT) / GIB)))
    remedy = (
        f"Give /dev/shm {advised} GiB. Docker: --shm-size={advised}g or --ipc=host. Compose: shm_size: {advised}gb. "
        f"Kubernetes: mount an emptyDir with medium: Memory and sizeLimit: {advised}Gi at /dev/shm."
    )
    has = f"/dev/shm has {size(facts.shm_free)} free"
    if facts.shm_total and facts.shm_total >= need:
        has += f" of {size(facts.shm_total)}"
        remedy = f"Remove what earlier processes left in /dev/shm. Or: {remedy}"
    if facts.shm_free < largest and backend == "mp" and features.CHECKS_FREE_SHM.holds_for(launch.version):
        yield failure(
            f"{has}, but one of vLLM's queues alone takes {size(largest)}, and this launch needs {size(need)} in all.",
            remedy,
            certain=is_known(launch.version) and facts.platform in ("cuda", "rocm", "cpu"),
        )
    else:
        yield warning(
            f"{has}, and this launch can use {size(need)}. When it fills, NCCL fails or a worker dies of SIGBUS.",
            remedy,
        )


def _queues(launch: Launch, facts: Facts, backend: str | None) -> tuple[int, list[tuple[int, int]]]:
    """The workers on this node, and the queues that they map, as (how many, bytes each)."""
    world = defaults.world_size(launch)
    if backend == "uni" and facts.platform == "cpu" and launch.env.get("VLLM_ENABLE_V1_MULTIPROCESSING", "1") == "1":
        backend = "mp"  # the CPU build moves even a single worker into a process of its own
    if backend not in ("mp", "ray"):
        return 0, []
    workers = defaults.local_gpus_needed(launch) if backend == "mp" else min(world, gpu_count(facts) or world)
    if workers < 1:
        return 0, []  # a front end whose engines all run elsewhere
    engines = defaults.local_engines(launch) if backend == "mp" else 1
    kinds = (degree(launch, "tensor") > 1) + (degree(launch, "decode-context") > 1)
    groups = (kinds * max(1, workers // degree(launch, "tensor")), _GROUP_QUEUE)
    if defaults.runs_v0(launch) or defaults.uses_compiled_graph(launch, gpu_count(facts)):
        return workers, [groups, (workers if world > 1 else 0, _NCCL_SEGMENT)]
    to_workers, replies = defaults.queue_sizes(launch)
    if workers < world and backend == "mp":  # one engine over several nodes; it runs on the first of them
        leads = not launch.integer("--node-rank")
        return workers, [groups, (int(leads), to_workers), (workers, _GROUP_QUEUE)]
    return workers, [groups, (engines, to_workers), (workers, replies)]


def _extras(launch: Launch, facts: Facts, workers: int) -> int:
    need = 8 * 256 * MIB if workers and launch.switch("--enable-shm-tensor-arena") else 0
    if launch.text("--mm-processor-cache-type") == "shm" and not (facts.model and facts.model.multimodal is False):
        cache = launch.number("--mm-processor-cache-gb")
        need += int(max(0.0, min(2**20, 4 if cache is None else cache)) * GIB)
    return need
