"""What vguard's presence costs in answered requests.

Two servers differ by more than is to be measured, and so does one from minute to minute. So one vLLM answers requests
with vguard running and with all of vguard's processes stopped, in turns. There is one client, so every delay of the
API server shows; but a core is mostly free, so vguard's own CPU time hardly does.
"""

import itertools
import time
from statistics import mean, stdev

import httpx

from scripts.bench.effort import Effort
from scripts.bench.server import Load, Server, cpu_seconds, guarded_vllm, now, request_body
from scripts.bench.tables import Figures, table, targets

TRIALS = 3
SECONDS_FOR_A_TRIAL = 150
SATURATED_SECONDS = 30
TARGET = 0.995
# A turn outlasts the pause between two reads of /metrics, or vguard would make up in its own for all that it missed.
REQUESTS_IN_A_TURN = 40
BLOCK = ("guarded", "bare", "bare", "guarded")


def take_turns(server: Server, seconds: float) -> list[Figures]:
    """For each block and each arm, the seconds that its requests took, and the engine's CPU time for them."""
    ours = server.own_processes()
    engine, numbers, blocks = [server.find("EngineCore")], itertools.count(10**5), []

    def turn(client, arm):
        for process in ours:
            process.resume() if arm == "guarded" else process.suspend()
        began, cpu = time.perf_counter(), cpu_seconds(engine)
        for number in itertools.islice(numbers, REQUESTS_IN_A_TURN):
            client.post("/v1/completions", json=request_body(number)).raise_for_status()
        return time.perf_counter() - began, cpu_seconds(engine) - cpu

    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client:
        try:
            turn(client, "guarded")
            deadline = now() + seconds
            while now() < deadline or len(blocks) < 2:
                turns = {"guarded": [], "bare": []}
                for arm in BLOCK:
                    turns[arm].append(turn(client, arm))
                blocks.append({arm: list(map(sum, zip(*times, strict=True))) for arm, times in turns.items()})
        finally:
            for process in ours:
                process.resume()
    return blocks


def cpu_share(server: Server, seconds: float) -> float:
    """Of vguard, in all the CPU time that it and a saturated vLLM use."""
    ours, everything, load = server.own_processes(), server.tree(), Load(server.url, pause=0)
    before = cpu_seconds(ours), cpu_seconds(everything)
    time.sleep(seconds)
    share = (cpu_seconds(ours) - before[0]) / (cpu_seconds(everything) - before[1])
    load.stop()
    return share


def measure(effort: Effort) -> Figures:
    seconds = effort.seconds or SECONDS_FOR_A_TRIAL * effort.trials
    with guarded_vllm() as server:
        return {"blocks": take_turns(server, seconds), "cpu share": cpu_share(server, min(seconds, SATURATED_SECONDS))}


def throughput(blocks: list[Figures], *, adjusted: bool) -> tuple[float, float]:
    """Guarded throughput over bare, and its standard error.

    Most of the noise is the machine's speed, which shows in the engine's CPU time. `adjusted` takes that out: only
    the time in which the engine waits, for a core or for the API server, is compared.
    """
    whole = mean(block["guarded"][0] for block in blocks)
    losses = [
        (guarded - bare - adjusted * (guarded_cpu - bare_cpu)) / whole
        for (guarded, guarded_cpu), (bare, bare_cpu) in ((block["guarded"], block["bare"]) for block in blocks)
    ]
    return 1 - mean(losses), stdev(losses) / len(losses) ** 0.5


def target(figures: Figures) -> str:
    served, error = throughput(figures["blocks"], adjusted=False)
    return targets(
        (
            "Throughput, against the same vLLM with vguard stopped",
            f"{served:.3f}, standard error {error:.3f}",
            f"at least {TARGET}",
            None if abs(served - TARGET) < 2 * error else served >= TARGET,
        )
    )


def losses(figures: Figures) -> str:
    rest, error = throughput(figures["blocks"], adjusted=True)
    return table(
        ("What vguard takes from a busy vLLM", "Share"),
        ("Time in which the engine waits longer, with one client", f"{1 - rest:.2%}, standard error {error:.2%}"),
        ("CPU time, with four clients", f"{figures['cpu share']:.2%}"),
    )


TABLES = {"throughput": target, "losses": losses}
