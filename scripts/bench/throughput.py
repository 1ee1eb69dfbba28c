"""What vguard's presence costs in answered requests.

Two servers differ by more than is to be measured, and so does one from minute to minute. So one vLLM answers requests
with vguard running and with all of vguard's processes stopped, in turns. There is one client, so every delay of the
API server shows; but a core is mostly free, so vguard's own CPU time hardly does.
"""

import itertools
import time
from statistics import mean, stdev

import httpx

from scripts.bench.server import cpu_seconds, now, request_body

# A turn outlasts the pause between two reads of /metrics, or vguard would make up in its own for all that it missed.
REQUESTS_IN_A_TURN = 40
BLOCK = ("guarded", "bare", "bare", "guarded")


def measure(server, ours, seconds):
    """For each block and each arm, the seconds that its requests took, and the engine's CPU time for them."""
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


def ratio(blocks, *, adjusted):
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
