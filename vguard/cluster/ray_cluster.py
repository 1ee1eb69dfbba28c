"""Which Ray cluster a launch will use, and whether that cluster can take it now.

vguard only looks. It starts, stops and changes no cluster; a private one ends with vLLM's process tree.
"""

import os
from dataclasses import dataclass

from vguard.cluster.ray_query import RayReport, ask
from vguard.core.failure import Cause, Obstacle
from vguard.core.launch import Launch
from vguard.core.text import printable
from vguard.launch.install import Install
from vguard.releases.defaults import local_engines, uses_ray, world_size

TIMEOUT = 1800.0  # as long as vLLM itself would wait for GPUs, so that no launch fails sooner under vguard
RECORD_TIMEOUT = 120.0  # a recorded cluster that does not answer is restarting, or long gone
RELEASE_TIMEOUT = 30.0  # for the GPUs of a crashed engine, where waiting longer would keep the cluster from growing
PROBE_SECONDS = 60


@dataclass(frozen=True)
class RayTarget:
    address: str
    record: str | None = None  # the file that gave the address; None for RAY_ADDRESS


def is_private(launch: Launch, gpu_count: int | None) -> bool:
    """Whether vLLM will start a Ray cluster of its own."""
    return uses_ray(launch, gpu_count) and find_target(launch) is None


def ray_obstacle(launch: Launch, install: Install, gpu_count: int | None) -> Obstacle | None:
    """What keeps this launch from getting its workers from Ray now. Blocks while it asks the cluster."""
    if not uses_ray(launch, gpu_count):
        return None
    # The interpreter has the last word: it may find the package in a place that vguard does not know of.
    if (
        install.has_package("ray") is False
        and (report := ask(launch, install, None, PROBE_SECONDS)).trouble == "package"
    ):
        return _missing_package(report)
    target = find_target(launch)
    if target is None:
        return _private_obstacle(launch, gpu_count)
    report = ask(launch, install, target.address, PROBE_SECONDS)
    return judge(target, report, gpus_needed(launch))


def find_target(launch: Launch) -> RayTarget | None:
    """The existing cluster that `ray.init()` would join, by Ray's own order; None if it would start one."""
    address = launch.text("RAY_ADDRESS")
    if address:
        return None if address == "local" else RayTarget(address)
    record = os.path.join(temp_folder(launch), "ray_current_cluster")
    try:
        # Anybody can write to that folder, and opening a FIFO must not block.
        with open(os.open(record, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            return RayTarget((file.read(300) or b"").decode(errors="replace").strip(), record)
    except (OSError, ValueError):
        return None


def temp_folder(launch: Launch) -> str:
    folders = (launch.text("RAY_TMPDIR"), launch.text("TMPDIR"), "/tmp")
    return os.path.join(next(folder for folder in folders if folder is not None), "ray")


def gpus_needed(launch: Launch) -> int:
    """Every engine that this command starts reserves one GPU for each of its workers."""
    if launch.text("--data-parallel-backend") == "ray":
        return world_size(launch) * (launch.integer("--data-parallel-size") or 1)
    return world_size(launch) * local_engines(launch)


def judge(target: RayTarget, report: RayReport, needed: int) -> Obstacle | None:
    cluster = f"the Ray cluster at {printable(target.address)}"
    if report.trouble == "package":
        return _missing_package(report)
    if report.trouble == "token":
        return Obstacle(
            Cause.ENVIRONMENT,
            f"an authentication token that {cluster} accepts ({_brief(report.detail)})",
            0,
            "Give this node the head's token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token, "
            "and set RAY_AUTH_MODE as it is set on the head.",
        )
    if report.trouble == "unreachable":
        return _silent_cluster(target, cluster, _brief(report.detail))
    if report.trouble:
        # A fault of the probe must not keep vLLM from trying.
        text = f"{cluster}, which vguard could not ask ({_brief(report.detail)})"
        return Obstacle(Cause.RAY_CLUSTER, text, 0, certain=False)
    if not report.has_local_node:
        return Obstacle(
            Cause.RAY_CLUSTER,
            f"this machine to join {cluster} ({_census(report, needed)})",
            TIMEOUT,
            "vLLM must run on a node of the cluster and see Ray's temp folder. Run `ray start --address ...` here.",
        )
    if report.free_gpus >= needed or (report.other_devices and not report.gpus):
        return None
    text = f"GPUs in {cluster}: {_census(report, needed)}"
    if report.autoscales:
        # It adds nodes only for work that is waiting, which is vLLM's placement group.
        timeout = RELEASE_TIMEOUT if report.gpus >= needed else 0
        return Obstacle(Cause.RAY_CLUSTER, f"{text}; it may grow once vLLM asks", timeout, certain=False)
    advice = (
        "Other jobs, or an earlier vLLM, hold the GPUs: see `ray status` and `ray list placement-groups`."
        if report.gpus >= needed
        else "Start the missing nodes with `ray start --address ...`; `ray status` shows which have joined."
    )
    return Obstacle(Cause.RAY_CLUSTER, text, TIMEOUT, advice)


def _silent_cluster(target: RayTarget, cluster: str, detail: str) -> Obstacle:
    if target.record is None:
        advice = "Start the Ray head, or correct RAY_ADDRESS."
        return Obstacle(Cause.RAY_CLUSTER, f"{cluster} to answer ({detail})", TIMEOUT, advice)
    record = printable(target.record)
    return Obstacle(
        Cause.RAY_CLUSTER,
        f"{cluster} to answer ({detail}); the record of it in {record} may be stale",
        RECORD_TIMEOUT,
        f"Start that cluster again, or set RAY_ADDRESS to another. For a private one, delete {record} "
        "or set RAY_ADDRESS=local.",
    )


def _private_obstacle(launch: Launch, gpu_count: int | None) -> Obstacle | None:
    """A private cluster has this machine's GPUs only. If they are too few, `ray start` has yet to run here."""
    needed = gpus_needed(launch)
    if not gpu_count or needed <= gpu_count or launch.get("RAY_OVERRIDE_RESOURCES"):
        return None
    return Obstacle(
        Cause.RAY_CLUSTER,
        f"a Ray cluster to join: a private one would have {gpu_count} of {needed} GPUs",
        0 if launch.text("RAY_ADDRESS") == "local" else TIMEOUT,
        "Run `ray start` on every node, this one included, and set RAY_ADDRESS to the head.",
    )


def _missing_package(report: RayReport) -> Obstacle:
    return Obstacle(
        Cause.ENVIRONMENT,
        f"the `ray` package, which this launch needs and vLLM's interpreter cannot import ({_brief(report.detail)})",
        0,
        "Install it beside vLLM (`pip install ray`), or use --distributed-executor-backend mp.",
    )


def _census(report: RayReport, needed: int) -> str:
    text = f"{report.free_gpus} of {needed} GPUs, {report.nodes} node{'s' * (report.nodes != 1)}"
    held = report.gpus - report.free_gpus
    return f"{text}, {held} more in use" if held > 0 else text


def _brief(detail: str) -> str:
    """The first sentence of one of Ray's messages."""
    return printable(detail.strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200])
