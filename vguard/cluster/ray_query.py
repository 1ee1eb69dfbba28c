"""Runs the Ray probe in vLLM's interpreter and environment, so that it sees the cluster as vLLM will."""

import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from vguard.cluster import ray_probe
from vguard.cluster.ray_probe import (
    ANSWERS,
    QUESTIONS,
    LocalWorkers,
    LostActors,
    RayCapacity,
    RayImportable,
    RayQuestion,
    RayTrouble,
    TroubleKind,
)
from vguard.core.failure import ActorDeath
from vguard.core.launch import Launch
from vguard.launch.edit import environment
from vguard.launch.install import Install
from vguard.run_child import child_command


@dataclass(frozen=True)
class RayReport:
    trouble: TroubleKind | None = None
    detail: str = ""
    nodes: int = 0
    gpus: int = 0
    free_gpus: int = 0
    other_devices: bool = False
    has_local_node: bool = True
    autoscales: bool = False
    deaths: tuple[ActorDeath, ...] = ()
    workers: tuple[int, ...] = ()  # process ids on this machine


def ask(
    launch: Launch,
    install: Install,
    address: str | None,
    seconds: int,
    *,
    pids: Sequence[int] | None = None,
    since: float = 0.0,
    living: bool = False,
) -> RayReport:
    """Blocks, and never raises. With no address, it only finds out whether Ray can be imported.

    With `pids`, it asks for the actors lost by the job that one of those processes began after `since`; with
    `living` too, for that job's workers.
    """
    if address and (refusal := _connection_error(address)):
        return RayReport("unreachable", refusal)
    if install.python is None:
        return RayReport("other", "vLLM's interpreter is not known")
    question = RayQuestion(address, seconds + 1, None if pids is None else tuple(pids), since, living)
    try:
        output = subprocess.run(
            child_command(install.python, ray_probe.__name__),
            env=environment(launch),
            input=QUESTIONS.encode(question),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=seconds,
            check=False,  # vguard's own reaping of orphans may take the status
        ).stdout
    except subprocess.TimeoutExpired:
        return RayReport("other", f"no answer in {seconds} s")
    except (OSError, ValueError) as error:
        return RayReport("other", str(error))
    return read_report(output)


def read_report(output: bytes) -> RayReport:
    match next(ANSWERS.read(output.split(b"\n")), None):
        case RayImportable():
            return RayReport()
        case RayTrouble(kind, detail):
            return RayReport(kind, detail)
        case RayCapacity(nodes, gpus, free_gpus, other_devices, has_local_node, autoscales):
            return RayReport(None, "", nodes, gpus, free_gpus, other_devices, has_local_node, autoscales)
        case LostActors(actors):
            return RayReport(deaths=tuple(ActorDeath(*actor) for actor in actors))
        case LocalWorkers(pids):
            return RayReport(workers=pids)
    return RayReport("other", "the probe ended without an answer")


def _connection_error(address: str) -> str | None:
    """Why the address accepts no connection, or None if it does. Ray takes many seconds to find that out."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port:
            socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except OSError as error:
        return error.strerror or str(error)
    except ValueError:
        pass  # whether that is an address is for Ray to say
    return None
