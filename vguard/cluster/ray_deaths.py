"""Asks Ray why a worker died.

vLLM logs the same line for a lost node, a killed process and a kill by Ray's memory monitor. Only Ray knows which.
"""

import glob
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace

from vguard.cluster.ray_cluster import find_target, temp_folder
from vguard.cluster.ray_query import ActorDeath, ask
from vguard.core.failure import Cause, Diagnosis, Evidence
from vguard.core.launch import Launch
from vguard.core.text import printable
from vguard.diagnosis.advice import advice_for
from vguard.launch.install import Install
from vguard.releases.defaults import uses_ray

SECONDS = 10  # the restart waits for this
LOG_TAIL = 2**20

# What the rest of an engine reports when one of its workers vanishes. Any other cause has evidence of its own.
SYMPTOMS = (Cause.RAY_CLUSTER, Cause.RAY_TIMEOUT, Cause.SILENT_DEATH, Cause.NCCL_ERROR, Cause.WORKER_TIMEOUT)

# The monitor also kills idle workers, which does no harm. The second form is that of older releases.
_MEMORY_KILL = re.compile(r"Selected to kill: \(Actor\(.*|Killing worker with task ID.*")


def ask_ray_why(
    diagnosis: Diagnosis, launch: Launch, install: Install, gpu_count: int | None, pids: Collection[int], since: float
) -> Diagnosis:
    """`diagnosis` with what Ray knows. `pids` are all that the start has had, and `since` is its epoch. Blocks."""
    if diagnosis.cause not in SYMPTOMS or not uses_ray(launch, gpu_count):
        return diagnosis
    target = find_target(launch)
    if target is None:
        return with_deaths(diagnosis, _private_deaths(launch, pids, since))
    if "://" in target.address:  # a client server, which does not tell
        return diagnosis
    return with_deaths(diagnosis, ask(launch, install, target.address, SECONDS, pids=list(pids), since=since).deaths)


def with_deaths(diagnosis: Diagnosis, deaths: Iterable[ActorDeath]) -> Diagnosis:
    death = min(deaths, key=lambda death: ("memory", "node", "worker").index(death.kind), default=None)
    if death is None:
        return diagnosis
    actor, host = printable(death.actor), printable(death.host)
    words = death.text.strip().partition("\n")[0][:400]
    evidence = Evidence(None, printable(f"Ray, on {actor} at {host}: {words}"))
    diagnosis = replace(diagnosis, evidence=(evidence, *diagnosis.evidence))
    if death.kind == "worker":  # it may have ended itself over the error that the log shows
        return diagnosis
    if death.kind == "memory":
        cause, summary = Cause.HOST_OOM, f"Ray's memory monitor killed {actor}, as {host} ran low on memory"
    else:
        cause, summary = Cause.RAY_CLUSTER, f"the Ray node at {host} was lost, and {actor} with it"
    return replace(diagnosis, cause=cause, summary=summary, advice=advice_for(cause), hints=frozenset())


def _private_deaths(launch: Launch, pids: Collection[int], since: float) -> list[ActorDeath]:
    """A private cluster ends with the engine, but its log stays, in a folder named after the engine's pid."""
    found = []
    for path in glob.glob(os.path.join(glob.escape(temp_folder(launch)), "session_*_*", "logs", "raylet.out")):
        if path.split(os.sep)[-3].rpartition("_")[2] not in map(str, pids):
            continue
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            facts = os.fstat(file.fileno())
            file.seek(max(0, facts.st_size - LOG_TAIL))
            if facts.st_mtime >= since and (kill := _MEMORY_KILL.search(file.read(LOG_TAIL).decode(errors="replace"))):
                found.append(ActorDeath("memory", "a worker", "localhost", kill.group()))
    return found
