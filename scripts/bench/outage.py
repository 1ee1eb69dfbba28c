"""Puts each supervisor through each fault."""

import contextlib
import sys

from scripts.bench import outage_report
from scripts.bench.effort import Effort
from scripts.bench.faults import hopeless, repeating_crash, strike
from scripts.bench.server import ARMS, Server, gpt2_words
from scripts.bench.tables import Figures

TRIALS = 3
TABLES = {
    "outages": outage_report.outages,
    "engine-kill": outage_report.engine_kill,
    "verdicts": outage_report.verdicts,
    "parts": outage_report.parts,
}


def measure(effort: Effort) -> Figures:
    results, trials = {}, effort.trials

    def note(fault: str, arm: str, trial: Figures) -> None:
        results.setdefault(fault, {}).setdefault(arm, []).append(trial)
        print(fault, "|", arm, "|", trial, file=sys.stderr, flush=True)

    # Idle single-process servers use next to no CPU, so these take turns, and drift hits all alike.
    with contextlib.ExitStack() as running:
        servers = [running.enter_context(Server(arm, gpt2_words())).wait_until_ready() for arm in ARMS]
        for fault in ["engine killed"] * (2 * trials + 1) + ["API server killed"] * trials + ["engine frozen"] * trials:
            for server in servers:
                note(fault, server.arm, strike(server, fault))
    # Idle workers do use it, so here each turn has a new server.
    for arm in ARMS * trials:
        with Server(arm, gpt2_words("-tp", 2)) as server:
            note("worker killed", arm, strike(server.wait_until_ready(), "worker killed"))
    for arm in ARMS:
        for _ in range(trials):
            note("hopeless", arm, hopeless(arm))
            note("stand-in", arm, repeating_crash(arm))
    return results
