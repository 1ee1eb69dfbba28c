"""What a waiting spare costs the vLLM that serves, and what a reload through it costs clients."""

import itertools
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx
import psutil

from scripts.bench.busy import BLOCK
from scripts.bench.server import Load, Server, cpu_seconds, now, request_body, until
from scripts.bench.tables import Figures

CLIENTS = 4
REQUESTS_IN_A_TURN = 12


def take_turns(server: Server, seconds: float) -> Figures:
    """As in `busy`: the spare, and vguard that probes it, are stopped in every other turn. The shield runs on."""
    serving = [top := server.find("api"), *top.children(recursive=True)]
    spare = [process for process in server.tree() if process not in (*serving, *server.own_processes())]
    paused, numbers, blocks = [psutil.Process(server.process.pid), *spare], itertools.count(10**5), []

    def ask(number):
        client.post("/v1/completions", json=request_body(number)).raise_for_status()

    def turn(arm):
        for process in reversed(paused) if arm == "guarded" else paused:
            process.resume() if arm == "guarded" else process.suspend()
        began, cpu = time.perf_counter(), cpu_seconds(serving)
        list(pool.map(ask, itertools.islice(numbers, REQUESTS_IN_A_TURN)))
        return time.perf_counter() - began, cpu_seconds(serving) - cpu

    with httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client, ThreadPoolExecutor(CLIENTS) as pool:
        try:
            turn("guarded")
            deadline, spare_cpu = now() + seconds, cpu_seconds(spare)
            while now() < deadline or len(blocks) < 2:
                turns = {"guarded": [], "bare": []}
                for arm in BLOCK:
                    turns[arm].append(turn(arm))
                blocks.append({arm: list(map(sum, zip(*times, strict=True))) for arm, times in turns.items()})
            spare_cpu = cpu_seconds(spare) - spare_cpu
        finally:
            for process in reversed(paused):
                if process.is_running():
                    process.resume()
    return {"blocks": blocks, "cpu share": spare_cpu / sum(block["guarded"][1] for block in blocks)}


def reload(server: Server) -> Figures:
    """How much longer than usual the slowest request takes, from the order until the old start has gone."""
    load, old = Load(server.url), server.find("api")
    until(lambda: len(load.results) >= 20, 60)
    before = len(load.results)
    subprocess.run(server.command("reload", *server.words, "--seed", "1"), check=True, capture_output=True)
    until(lambda: not old.is_running(), 60)
    load.stop()
    return {"delay": max(load.seconds[before:]) - median(load.seconds[:before]), "failed": load.failures()}
