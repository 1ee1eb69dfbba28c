"""Asks a Ray cluster a question. It runs under vLLM's interpreter, so that vguard never imports Ray itself.

Started through `run_child`, it reads one `RayQuestion` on stdin and prints one answer. It must work on Python 3.9.

It reads the cluster's state as `ray status` does and does not become a driver, because each driver leaves a job record
and log files on a cluster that is not ours. Those calls are not public, so `ray.init` is the fallback for a release
that has moved them.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import signal
import socket
import sys
from typing import Any, Literal, NamedTuple, Union

from vguard.messages import MessageCodec

CLOCK_SKEW = 60  # between this machine and the head
# Ray's names for accelerators that are not GPUs, and the mark that it gives a node with any kind that it detects.
OTHER_DEVICES = ("TPU", "NPU", "HPU", "MLU", "RBLN", "MBLT", "TTNPU", "FURIOSA", "neuron_cores", "accelerator_type:")


TroubleKind = Literal["package", "token", "unreachable", "other"]
DeathKind = Literal["memory", "node", "worker"]


class RayQuestion(NamedTuple):
    address: str | None  # None asks only whether Ray can be imported
    seconds: int  # after which the probe ends itself
    driver_pids: tuple[int, ...] | None  # asks for the actors that their job lost, in place of the capacity
    since: float  # when that job began at the earliest, in Unix time
    living: bool = False  # asks for that job's living workers on this machine, in place of the lost ones


class RayImportable(NamedTuple):
    pass


class RayTrouble(NamedTuple):
    kind: TroubleKind
    detail: str


class RayCapacity(NamedTuple):
    nodes: int
    gpus: int
    free_gpus: int
    other_devices: bool
    has_local_node: bool = True
    autoscales: bool = False


class LostActor(NamedTuple):
    kind: DeathKind
    actor: str
    host: str
    text: str


class LostActors(NamedTuple):
    actors: tuple[LostActor, ...]


class LocalWorkers(NamedTuple):
    pids: tuple[int, ...]


RayAnswer = Union[RayImportable, RayTrouble, RayCapacity, LostActors, LocalWorkers]  # noqa: UP007 (Python 3.9)
QUESTIONS: MessageCodec[RayQuestion] = MessageCodec(RayQuestion)
ANSWERS: MessageCodec[RayAnswer] = MessageCodec(
    RayImportable, RayTrouble, RayCapacity, LostActors, LocalWorkers, nested=(LostActor,)
)


def answer(question: RayQuestion) -> RayAnswer:
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        return RayTrouble("package", str(error))
    if not hasattr(ray, "init"):  # a folder named ray, such as Ray's own temp folder, on the path
        return RayTrouble("package", "No module named 'ray'")
    address = question.address
    try:
        if question.driver_pids is not None:
            find = local_workers if question.living else lost_actors
            return find(ray, connect(ray, address)[1], question.driver_pids, question.since)
        return RayImportable() if address is None else capacity(ray, address)
    except Exception as error:
        return RayTrouble(kind_of(error), str(error) or type(error).__name__)


def connect(ray: Any, address: str | None) -> tuple[Any, Any]:
    # With no token at all, Ray's compiled client aborts the process.
    with contextlib.suppress(ImportError):
        tokens = importlib.import_module("ray._private.authentication.authentication_token_setup")
        tokens.ensure_token_if_auth_enabled(create_token_if_missing=False)
    address = importlib.import_module("ray._private.services").canonicalize_bootstrap_address(address)
    client = ray._raylet.GcsClient(address=address)  # raises when it is refused, where the state reader would wait
    state = importlib.import_module("ray._private.state").GlobalState()
    state._initialize_global_state(
        ray._raylet.GcsClientOptions.create(address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=False)
    )
    return client, state


def capacity(ray: Any, address: str) -> RayCapacity:
    if "://" not in address:
        with contextlib.suppress(AttributeError, ImportError, TypeError):
            client, state = connect(ray, address)
            nodes = state.node_table()
            return count(nodes, state.available_resources())._replace(
                # A driver attaches to its node through this socket.
                has_local_node=any(os.path.exists(node["RayletSocketName"]) for node in nodes if node["Alive"]),
                autoscales=autoscales(client),
            )
    ray.init(address=address, log_to_driver=False)
    return count(ray.nodes(), ray.available_resources())


def count(nodes: list[dict[str, Any]], available: dict[str, float]) -> RayCapacity:
    alive = [node["Resources"] for node in nodes if node["Alive"]]
    return RayCapacity(
        nodes=len(alive),
        gpus=int(sum(resources.get("GPU", 0) for resources in alive)),
        free_gpus=int(available.get("GPU", 0) + 1e-6),
        other_devices=any(name.startswith(OTHER_DEVICES) for resources in alive for name in resources),
    )


def autoscales(client: Any) -> bool:
    """Whether something may add nodes. Every cluster runs an autoscaler, but most have no provider to ask."""
    status = json.loads(client.internal_kv_get(b"__autoscaling_status", None, timeout=10) or "{}")
    if types := (status.get("autoscaler_report") or {}).get("active_nodes"):
        return any(not name.startswith("node_") for name in types)  # with no provider, each node is its own type
    # The second autoscaler publishes no such report, but the nodes that a provider made carry its ids.
    return any(getattr(node, "instance_id", "") for node in client.get_all_node_info(timeout=10).values())


def actors_of(ray: Any, state: Any, pids: tuple[int, ...], since: float, condition: str) -> list[dict[str, Any]]:
    """The ALIVE or DEAD actors of the job which one of these processes drove."""
    jobs = [
        job
        for job in state.job_table()
        if job["DriverPid"] in pids
        and job["StartTime"] / 1000 > since - CLOCK_SKEW
        and is_local(job["DriverIPAddress"])
    ]
    # In a container a later start can have the same pid.
    newest = {job["DriverPid"]: job["JobID"] for job in sorted(jobs, key=lambda job: job["StartTime"])}
    tables = [state.actor_table(None, ray.JobID.from_hex(job_id), condition) for job_id in newest.values()]
    return [actor for table in tables for actor in table.values()]


def local_workers(ray: Any, state: Any, pids: tuple[int, ...], since: float) -> LocalWorkers:
    actors = actors_of(ray, state, pids, since, "ALIVE")
    return LocalWorkers(tuple(actor["Pid"] for actor in actors if is_local(actor["Address"]["IPAddress"])))


def lost_actors(ray: Any, state: Any, pids: tuple[int, ...], since: float) -> LostActors:
    found = []
    kind: DeathKind
    for actor in actors_of(ray, state, pids, since, "DEAD"):
        cause = actor["DeathCause"]
        died = cause.actor_died_error_context
        if cause.HasField("oom_context"):
            kind, text = "memory", cause.oom_context.error_message
        elif died.reason in (died.WORKER_DIED, died.NODE_DIED):
            kind, text = "node" if died.reason == died.NODE_DIED else "worker", died.error_message
        else:
            continue  # ended by vLLM, or with it
        name = actor["Name"] or actor["ActorClassName"]
        found.append(LostActor(kind, name, actor["Address"]["IPAddress"], text[:1000]))
    return LostActors(tuple(found))


def is_local(host: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return True
    return False


def kind_of(error: Exception) -> TroubleKind:
    if type(error).__name__ == "AuthenticationError":
        return "token"
    if isinstance(error, (ConnectionError, TimeoutError)) or type(error).__name__ in ("RpcError", "GetTimeoutError"):
        return "unreachable"
    return "other"


def main() -> None:
    question = next(QUESTIONS.read(sys.stdin.buffer))
    signal.alarm(question.seconds)  # ends this process even if vguard is gone and Ray blocks in compiled code
    reply = ANSWERS.encode(answer(question))
    print(reply.decode(), end="", flush=True)
    os._exit(0)  # Ray's own exit handlers can wait for the cluster
