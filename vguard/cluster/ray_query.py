"""Runs the Ray probe in vLLM's interpreter and environment, so that it sees the cluster as vLLM will."""

import json
import socket
import subprocess
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from vguard.cluster import ray_probe
from vguard.core.failure import ActorDeath
from vguard.core.launch import Launch
from vguard.launch.edit import environment
from vguard.launch.install import Install


@dataclass(frozen=True)
class RayReport:
    trouble: Literal["package", "token", "unreachable", "other"] | None = None
    detail: str = ""
    nodes: int = 0
    gpus: int = 0
    free_gpus: int = 0
    other_devices: bool = False
    has_local_node: bool = True
    autoscales: bool = False
    deaths: tuple[ActorDeath, ...] = ()


def ask(launch: Launch, install: Install, address: str | None, seconds: int, **question: object) -> RayReport:
    """Blocks, and never raises. With no address, it only finds out whether Ray can be imported."""
    if address and (refusal := _knock(address)):
        return RayReport("unreachable", refusal)
    if install.python is None:
        return RayReport("other", "vLLM's interpreter is not known")
    try:
        output = subprocess.run(
            [install.python, ray_probe.__file__, json.dumps({"address": address, "seconds": seconds + 1, **question})],
            env=environment(launch),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=seconds,
            check=False,  # vguard's own reaping of orphans may take the status
        ).stdout
    except subprocess.TimeoutExpired:
        return RayReport("other", f"no answer in {seconds} s")
    except (OSError, ValueError) as error:
        return RayReport("other", str(error))
    return read_report(output.decode(errors="replace"))


def read_report(output: str) -> RayReport:
    for line in output.split("\n"):
        if line.startswith(ray_probe.MARK):
            try:
                found = json.loads(line.removeprefix(ray_probe.MARK))
                return RayReport(**{**found, "deaths": tuple(ActorDeath(**death) for death in found.get("deaths", ()))})
            except (ValueError, TypeError, AttributeError):
                break
    return RayReport("other", "the probe ended without an answer")


def _knock(address: str) -> str | None:
    """Why nothing answers there, if so. Ray takes many seconds to find that out."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port:
            socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except OSError as error:
        return error.strerror or str(error)
    except ValueError:
        pass  # whether that is an address is for Ray to say
    return None
