"""What vguard adds to a launch, and what it uses beside a vLLM that has no requests."""

import tempfile
import time
from pathlib import Path
from statistics import median

from scripts.bench.effort import Effort
from scripts.bench.server import PEER, Server, born, cpu_seconds, guarded_vllm
from scripts.bench.tables import MOST_MEMORY, Figures, column, ratio, targets
from tests.standin.install import StandIn

TRIALS = 2
SECONDS = 60
SETTLE_SECONDS = 5


def megabytes(server: Server) -> float:
    return sum(process.memory_full_info().pss for process in server.own_processes()) / 1e6


def peer_megabytes() -> float:
    """The peer only starts a program and waits, so the stand-in will do, and saves a start of vLLM."""
    with tempfile.TemporaryDirectory(prefix="vguard-bench-") as folder:
        standin = StandIn(Path(folder))
        standin.script({})
        with Server(PEER, ["m"], standin.executable) as peer:
            return megabytes(peer.wait_until_ready())


def measure(effort: Effort) -> Figures:
    seconds, figures = effort.seconds or SECONDS, {"peer memory": peer_megabytes(), "launches": []}
    for number in range(1, effort.trials + 1):
        with guarded_vllm() as server:
            spawned = born(server.find("api").pid)
            figures["launches"].append({"added": spawned - server.began, "start": server.ready_at - spawned})
            if number == effort.trials:
                time.sleep(SETTLE_SECONDS)
                ours = server.own_processes()
                before = cpu_seconds(ours)
                time.sleep(seconds)
                figures |= {"cpu": (cpu_seconds(ours) - before) / seconds, "memory": megabytes(server)}
    return figures


def costs(figures: Figures) -> str:
    launches, memory, cpu = figures["launches"], figures["memory"], figures["cpu"]
    share = ratio(launches, "added", "start")
    added, start = (median(column(launches, key)) for key in ("added", "start"))
    return targets(
        (
            "Time added to a launch, against vLLM's start",
            f"{share:.1%} ({added:.2f} s of {start:.1f} s)",
            "at most 2%",
            share <= 0.02,
        ),
        (
            f"Memory, against `{PEER}`'s",
            f"{memory / figures['peer memory']:.2f} ({memory:.0f} MB)",
            f"at most {MOST_MEMORY} MB",
            memory <= MOST_MEMORY,
        ),
        ("CPU when idle, in one core", f"{cpu:.2%}", "at most 0.5%", cpu <= 0.005),
    )


TABLES = {"idle": costs}
