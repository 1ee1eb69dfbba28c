"""What the shield costs, against a direct connection to the same server in the same run.

The arms alternate, so that drift in the machine's speed falls on both. The resume hook is loaded, and records the
shield's streams only.
"""

import asyncio
import contextlib
import statistics
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
import psutil

from scripts.bench import resume
from scripts.bench.effort import Effort, real_vllm
from scripts.bench.hooked import hooked_server
from scripts.bench.server import cpu_seconds
from scripts.bench.tables import Figures, table
from tests.standin import instant
from vguard.core.launch import Endpoint
from vguard.shield.config import ProxyConfig, ServerTraits
from vguard.shield.link import ProxyLink
from vguard.shield.proxy.process import remove
from vguard.shield.sockets import PrivateAddress, listen

TRIALS = 3
REQUESTS_IN_A_TRIAL = 1000
SECONDS_FOR_A_TRIAL = 45
ARMS = ("direct", "shield")
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Tell a long story. " * 10}], "temperature": 0}
Ask = Callable[[str, dict[str, Any]], Awaitable[bytes]]


@contextlib.asynccontextmanager
async def both_ways(command: Callable[[str], list[str]]) -> AsyncIterator[tuple[Ask, psutil.Process, psutil.Process]]:
    """Starts a server on a private socket, and a shield in front of it. Gives both their processes."""
    private, listener = PrivateAddress(as_file=True), listen(Endpoint(host="127.0.0.1", port=0))
    path = str(private.address)
    urls = {"direct": "http://localhost", "shield": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    sessions = {"direct": aiohttp.ClientSession(connector=aiohttp.UnixConnector(path, keepalive_timeout=2))}
    sessions["shield"] = aiohttp.ClientSession()
    shield = ProxyLink(listener, ProxyConfig(), path)

    async def ask(arm: str, body: dict[str, Any]) -> bytes:
        async with sessions[arm].post(urls[arm] + "/v1/chat/completions", json=body, raise_for_status=True) as answer:
            return await answer.read()

    try:
        await shield.start()
        async with hooked_server(command(path), sessions["direct"]) as (server, key):
            shield.up(ServerTraits(resume_key=key))
            yield ask, psutil.Process(shield.pid), server
    finally:
        for session in sessions.values():
            await session.close()
        await shield.close()
        remove(private.leftovers)


def in_turn(number: int) -> tuple[str, ...]:
    return ARMS if number % 2 else ARMS[::-1]


async def latency(ask: Ask, body: dict[str, Any], count: int) -> Figures:
    """For each arm, the percentiles in milliseconds."""
    times: dict[str, list[float]] = {arm: [] for arm in ARMS}
    for number in range(-100, count):
        for arm in in_turn(number):
            began = time.perf_counter()
            await ask(arm, body)
            if number >= 0:
                times[arm].append((time.perf_counter() - began) * 1000)
    return {arm: statistics.quantiles(times[arm], n=100) for arm in ARMS}


async def chunk_rate(ask: Ask, proxy: psutil.Process, rounds: int, streams: int = 64, tokens: int = 1000) -> Figures:
    rates: dict[str, list[float]] = {arm: [] for arm in ARMS}
    cpu = cpu_seconds([proxy])
    for number in range(rounds):
        for arm in in_turn(number):
            began = time.perf_counter()
            bodies = await asyncio.gather(
                *(ask(arm, {**CHAT, "stream": True, "max_tokens": tokens}) for _ in range(streams))
            )
            rates[arm].append(streams * tokens / (time.perf_counter() - began))
            assert all(body.count(b" word") == tokens for body in bodies)
    each = (cpu_seconds([proxy]) - cpu) / (rounds * streams * tokens)
    return {arm: statistics.median(rates[arm]) for arm in ARMS} | {"cpu": each, "memory": proxy.memory_info().rss}


async def throughput(
    ask: Ask, proxy: psutil.Process, server: psutil.Process, seconds: float, clients: int = 16, tokens: int = 16
) -> Figures:
    """Many short rounds: the ratio of two neighbours is steadier than that of two long runs."""

    async def one_round(arm: str) -> float:
        body = {**CHAT, "max_tokens": tokens, "ignore_eos": True}
        began, cpu = time.perf_counter(), cpu_seconds([server])
        bodies = await asyncio.gather(*(ask(arm, {**body, "stream": number % 2 == 0}) for number in range(clients)))
        assert all(b'"finish_reason":"length"' in body for body in bodies)
        front_end[arm].append((cpu_seconds([server]) - cpu) / (clients * tokens))
        return time.perf_counter() - began

    front_end: dict[str, list[float]] = {arm: [] for arm in ARMS}
    for arm in ARMS:
        await one_round(arm)
    times: dict[str, list[float]] = {arm: [] for arm in ARMS}
    deadline, cpu = time.monotonic() + seconds, cpu_seconds([proxy])
    while time.monotonic() < deadline or len(times["direct"]) < 2:
        for arm in in_turn(len(times["direct"])):
            times[arm].append(await one_round(arm))
    ratios = [direct / shield for direct, shield in zip(*times.values(), strict=True)]
    return {arm: clients * tokens / statistics.mean(times[arm]) for arm in ARMS} | {
        "front end": {arm: statistics.median(front_end[arm]) * 1e6 for arm in ARMS},
        "error": statistics.stdev(ratios) / len(ratios) ** 0.5,
        "cpu": (cpu_seconds([proxy]) - cpu) / sum(times["shield"]),
    }


async def on_stand_in(trials: int) -> Figures:
    count = REQUESTS_IN_A_TRIAL * trials
    async with both_ways(lambda path: [sys.executable, instant.__file__, path]) as (ask, proxy, _):
        return {
            "Whole answer": await latency(ask, CHAT, count),
            "One-token stream": await latency(ask, {**CHAT, "stream": True, "max_tokens": 1}, count),
            "chunks": await chunk_rate(ask, proxy, 2 * trials),
        }


async def on_real_vllm(seconds: float) -> Figures:
    real = real_vllm()
    command = [str(real.executable), "serve", str(real.smol), "--served-model-name", "m", *real.ARGS]
    async with both_ways(lambda path: [*command, "--uds", path]) as (ask, proxy, server):
        return {"tokens": await throughput(ask, proxy, server, seconds)}


def measure(effort: Effort) -> Figures:
    seconds = effort.seconds or SECONDS_FOR_A_TRIAL * effort.trials
    return asyncio.run(on_stand_in(effort.trials)) | asyncio.run(on_real_vllm(seconds)) | asyncio.run(resume.measure())


def costs(figures: Figures) -> str:
    def row(name: str, direct: float, shield: float, digits: int, error: str = "", use: str = "") -> tuple[str, ...]:
        return name, f"{direct:,.{digits}f}", f"{shield:,.{digits}f}", f"{shield / direct:.2f}{error}", use

    chunks, tokens = figures["chunks"], figures["tokens"]
    chunk_use = f"{chunks['cpu'] * 1e6:.0f} µs of CPU a chunk, {chunks['memory'] / 2**20:.0f} MiB"
    error, token_use = f", standard error {tokens['error']:.2f}", f"{tokens['cpu']:.1%} of a core"
    return table(
        ("", "Direct", "Shield", "Ratio", "The shield uses"),
        *(
            row(f"{name}, {label}, ms", figures[name]["direct"][index], figures[name]["shield"][index], 2)
            for name in ("Whole answer", "One-token stream")
            for label, index in (("median", 49), ("99th percentile", 98))
        ),
        row("Chunks a second", chunks["direct"], chunks["shield"], 0, use=chunk_use),
        row("Tokens a second", tokens["direct"], tokens["shield"], 1, error, token_use),
        row("CPU of vLLM's API server, µs a token", *(tokens["front end"][arm] for arm in ARMS), 0),
    )


TABLES = {"shield": costs, "resume": resume.costs}
