"""Puts each supervisor through each fault."""

import itertools
import sys

from scripts.bench import outage_report, spare
from scripts.bench.effort import Effort
from scripts.bench.faults import hopeless, repeating_crash, strike
from scripts.bench.server import ARMS, FULL, SPARE, Server, gpt2_words, now
from scripts.bench.tables import Figures

TRIALS = 3
SECONDS_FOR_A_TRIAL = 60  # of throughput beside a spare
TABLES = {
    "outages": outage_report.outages,
    "outage-targets": outage_report.outage_targets,
    "spare-cost": outage_report.spare_cost,
    "verdicts": outage_report.verdicts,
    "parts": outage_report.parts,
}


def measure(effort: Effort) -> Figures:
    results, trials = {}, effort.trials

    def note(fault: str, arm: str, trial: Figures) -> None:
        results.setdefault(fault, {}).setdefault(arm, []).append(trial)
        print(fault, "|", arm, "|", {key: trial[key] for key in trial.keys() - {"blocks"}}, file=sys.stderr, flush=True)

    one = ["engine killed"] * (2 * trials + 1) + ["API server killed"] * trials + ["engine frozen"] * trials
    for size, arm in itertools.product((1, 2), ARMS):
        faults = one if size == 1 else ["worker killed, -tp 2"] * (trials + 1)
        if (size, arm) == (2, FULL):
            faults += ["engine frozen, -tp 2"] * trials
        with Server(arm, gpt2_words("-tp", size)) as server:
            server.wait_until_ready()
            if arm == SPARE:
                note(
                    f"waiting, -tp {size}",
                    arm,
                    spare.take_turns(server, effort.seconds or SECONDS_FOR_A_TRIAL * trials),
                )
            if (size, arm) == (1, SPARE):
                at = now()
                note("reload", arm, spare.reload(server))
                server.wait_until_ready(since=at)
            for left, fault in enumerate(faults, 1 - len(faults)):
                note(fault, arm, strike(server, fault, is_last=left == 0))
    for arm in ARMS:
        for _ in range(trials):
            note("hopeless", arm, hopeless(arm))
            note("stand-in", arm, repeating_crash(arm))
    return results
