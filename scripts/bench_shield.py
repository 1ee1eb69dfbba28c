#!/usr/bin/env python3
"""What the shield costs, against a direct connection to the same server in the same run.

    scripts/bench_shield.py                      latency and chunks a second, on a fast stand-in (about 30 s)
    scripts/bench_shield.py --real VLLM MODEL    also throughput on real vLLM (about 4 minutes in all)

The arms alternate, so that drift in the machine's speed falls on both. Run it on a quiet machine.
"""

import argparse
import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from aiohttp import web

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.bench.server import cpu_seconds
from tests.support.real import RealVllm
from vguard.core.launch import Endpoint
from vguard.shield.config import ProxyConfig, ServerTraits
from vguard.shield.link import ProxyLink
from vguard.shield.proxy.process import remove
from vguard.shield.sockets import PrivateAddress, listen

ARMS = ("direct", "shield")
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Tell a long story. " * 10}], "temperature": 0}
Ask = Callable[[str, dict[str, Any]], Awaitable[bytes]]


async def stand_in(path: str) -> None:
    """Answers at once, with events as long as vLLM's."""

    def event(choice: dict[str, Any], **more: Any) -> bytes:
        head = {"id": "chatcmpl-9d4f0c7e5b2a4c31", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        choice = {"index": 0, "logprobs": None, "finish_reason": None, **choice}
        return b"data: %s\n\n" % json.dumps({**head, "choices": [choice], **more}, separators=(",", ":")).encode()

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        body = await request.json() if request.body_exists else {}
        if not body.get("stream"):
            return web.json_response({"choices": [{"message": {"content": " word" * 50}, "finish_reason": "length"}]})
        ids = body.get("return_token_ids")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(event({"delta": {"role": "assistant"}}, prompt_token_ids=[1234] * 60 if ids else None))
        token = event({"delta": {"content": " word"}, "token_ids": [1234] if ids else None})
        for _ in range(body["max_tokens"]):
            await response.write(token)
            await asyncio.sleep(0)  # as an engine does, a token for every stream in turn
        await response.write(b"data: [DONE]\n\n")
        return response

    await asyncio.get_running_loop().create_unix_server(web.Server(handle, access_log=None), path)
    await asyncio.Event().wait()


@contextlib.asynccontextmanager
async def both_ways(command: Callable[[str], list[str]]) -> AsyncIterator[tuple[Ask, psutil.Process]]:
    """Starts a server on a private socket, and a shield in front of it."""
    private, listener = PrivateAddress(as_file=True), listen(Endpoint(host="127.0.0.1", port=0))
    path = str(private.address)
    urls = {"direct": "http://localhost", "shield": f"http://127.0.0.1:{listener.getsockname()[1]}"}
    sessions = {"direct": aiohttp.ClientSession(connector=aiohttp.UnixConnector(path, keepalive_timeout=2))}
    sessions["shield"] = aiohttp.ClientSession()
    shield = ProxyLink(listener, ProxyConfig(), path)
    server = subprocess.Popen(
        command(path), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
    )

    async def ask(arm: str, body: dict[str, Any]) -> bytes:
        async with sessions[arm].post(urls[arm] + "/v1/chat/completions", json=body, raise_for_status=True) as answer:
            return await answer.read()

    try:
        await shield.start()
        while True:
            if server.poll() is not None:
                sys.exit(f"the server ended with status {server.returncode}; run it by hand: {' '.join(command(path))}")
            with contextlib.suppress(aiohttp.ClientError):
                await ask("direct", {**CHAT, "max_tokens": 1})
                break
            await asyncio.sleep(0.2)
        shield.up(ServerTraits())
        yield ask, psutil.Process(shield.pid)
    finally:
        for session in sessions.values():
            await session.close()
        await shield.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, 9)
        server.wait()
        remove(private.leftovers)


def in_turn(number: int) -> tuple[str, ...]:
    return ARMS if number % 2 else ARMS[::-1]


async def latency(ask: Ask, name: str, body: dict[str, Any], count: int = 3000) -> None:
    times: dict[str, list[float]] = {arm: [] for arm in ARMS}
    for number in range(-100, count):
        for arm in in_turn(number):
            began = time.perf_counter()
            await ask(arm, body)
            if number >= 0:
                times[arm].append((time.perf_counter() - began) * 1000)
    for label, index in (("median", 49), ("p99", 98)):
        direct, shield = (statistics.quantiles(times[arm], n=100)[index] for arm in ARMS)
        print(f"{name}, {label}: direct {direct:.2f} ms, shield {shield:.2f} ms, added {shield - direct:.2f} ms")


async def chunk_rate(ask: Ask, proxy: psutil.Process, streams: int = 64, tokens: int = 1000, rounds: int = 5) -> None:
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
    direct, shield = (statistics.median(rates[arm]) for arm in ARMS)
    each = (cpu_seconds([proxy]) - cpu) / (rounds * streams * tokens) * 1e6
    print(f"chunks a second over {streams} streams: direct {direct:,.0f}, shield {shield:,.0f}")
    print(f"the shield: {each:.0f} µs of CPU a chunk, {proxy.memory_info().rss / 2**20:.0f} MiB resident")


async def throughput(ask: Ask, proxy: psutil.Process, seconds: float, clients: int = 16, tokens: int = 16) -> None:
    """Many short rounds: the ratio of two neighbours is steadier than that of two long runs."""

    async def one_round(arm: str) -> float:
        body = {**CHAT, "max_tokens": tokens, "ignore_eos": True}
        began = time.perf_counter()
        bodies = await asyncio.gather(*(ask(arm, {**body, "stream": number % 2 == 0}) for number in range(clients)))
        assert all(b'"finish_reason":"length"' in body for body in bodies)
        return time.perf_counter() - began

    for arm in ARMS:
        await one_round(arm)
    times: dict[str, list[float]] = {arm: [] for arm in ARMS}
    deadline, cpu = time.monotonic() + seconds, cpu_seconds([proxy])
    while time.monotonic() < deadline or len(times["direct"]) < 2:
        for arm in in_turn(len(times["direct"])):
            times[arm].append(await one_round(arm))
    direct, shield = (clients * tokens / statistics.mean(times[arm]) for arm in ARMS)
    ratios = [plain / shielded for plain, shielded in zip(*times.values(), strict=True)]
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"real vLLM, {clients} clients, tokens a second: direct {direct:.1f}, shield {shield:.1f}")
    print(f"shield / direct: {shield / direct:.3f} (standard error {error:.3f}, {len(ratios)} pairs of rounds)")
    print(f"the shield: {(cpu_seconds([proxy]) - cpu) / sum(times['shield']):.1%} of one core")


async def measure(options: argparse.Namespace) -> None:
    async with both_ways(lambda path: [sys.executable, __file__, "--stand-in", path]) as (ask, proxy):
        await latency(ask, "whole answer", CHAT)
        await latency(ask, "one-token stream", {**CHAT, "stream": True, "max_tokens": 1})
        await chunk_rate(ask, proxy)
    if options.real:
        vllm, model = options.real
        command = [vllm, "serve", model, "--served-model-name", "m", *RealVllm.ARGS]
        async with both_ways(lambda path: [*command, "--uds", path]) as (ask, proxy):
            await throughput(ask, proxy, options.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", nargs=2, metavar=("VLLM", "MODEL"), help="vLLM's executable, and a chat model")
    parser.add_argument("--seconds", type=float, default=170, help="how long to measure real vLLM")
    parser.add_argument("--stand-in", help=argparse.SUPPRESS)
    given = parser.parse_args()
    asyncio.run(stand_in(given.stand_in) if given.stand_in else measure(given))
