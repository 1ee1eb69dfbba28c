"""Runs the Ray probe in vLLM's interpreter and environment, so that it sees the cluster as vLLM will."""

import json
import socket
import subprocess
from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

from vguard.engine import ray_probe
from vguard.launch.edit import environment
from vguard.launch.install import Install
from vguard.model.launch import Launch


@dataclass(frozen=True)
class Death:
    kind: Literal["memory", "node", "worker"]
    actor: str
    host: str
    text: str  # Ray's own words


@dataclass(frozen=True)
class Report:
    trouble: Literal["package", "token", "unreachable", "other"] | None = None
    detail: str = ""
    nodes: int = 0
    gpus: int = 0
    free_gpus: int = 0
    other_devices: bool = False
    has_local_node: bool = True
    autoscales: bool = False
    deaths: tuple[Death, ...] = ()


def ask(launch: Launch, install: Install, address: str | None, seconds: int, **question: object) -> Report:
    """Blocks, and never raises. With no address, it only finds out whether Ray can be imported."""
    if address and (refusal := _knock(address)):
        return Report("unreachable", refusal)
    if install.python is None:
        return Report("other", "vLLM's interpreter is not known")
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
        return Report("other", f"no answer in {seconds} s")
    except (OSError, ValueError) as error:
        return Report("other", str(error))
    return read_report(output.decode(errors="replace"))


def read_report(output: str) -> Report:
    for line in output.split("\n"):
        if line.startswith(ray_probe.MARK):
            try:
                found = json.loads(line.removeprefix(ray_probe.MARK))
                return Report(**{**found, "deaths": tuple(Death(**death) for death in found.get("deaths", ()))})
            except (ValueError, TypeError, AttributeError):
                break
    return Report("other", "the probe ended without an answer")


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
