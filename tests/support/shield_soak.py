"""Sends one seeded, mixed load to the stand-in twice: straight to its port, and through the shield."""

import asyncio
import json
import random
import resource
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field

import aiohttp

from tests.shield.reading import read
from tests.standin import toy_model
from tests.standin.endings import ENGINE_BUG, GPU_OOM
from tests.standin.install import StandIn
from tests.support.guard import Guard

MB = 10**6
SLOW_RATE = 10_000  # bytes a second
GIVE_UP_SECONDS = 400
KILLED = {"ends": "SIGKILL"}


@dataclass(frozen=True)
class SoakSize:
    streams: int
    open_files: int  # the hard limit, in the runs that have one
    backlog: int
    largest_body: int
    busy_seconds: float
    slow_seconds: float  # how long a slow reader reads slowly, before it takes the rest
    faults: int  # crashes for the engine's own reasons, after two for lack of memory


FULL = SoakSize(2000, 1024, 1024, 20 * MB, busy_seconds=12, slow_seconds=70, faults=3)
SHORT = SoakSize(150, 128, 128, 2 * MB, busy_seconds=0.5, slow_seconds=0.5, faults=0)


@dataclass(frozen=True)
class Job:
    kind: str
    path: str
    body: dict | None
    delay: float
    slow_seconds: float = 0.0


def jobs_for(seed, size):
    rng = random.Random(seed)
    spread = size.streams / 400

    def delay():
        return rng.uniform(0, spread) * rng.choice([0, 0, 1])  # two thirds come at once

    def generation(number, **fields):
        text = f"request {number}"
        chat = rng.random() < 0.5
        body = {"messages": [{"role": "user", "content": text}]} if chat else {"prompt": text}
        body |= {"model": "toy", "max_tokens": rng.randint(4, 24), **fields}
        body |= rng.choice([{}, {}, {"temperature": 0.7}, {"top_k": 40}, {"stop": ["cat cat"]}])
        return "/v1/chat/completions" if chat else "/v1/completions", body

    few = range(max(size.streams // 100, 2))
    jobs = [Job("stream", *generation(number, stream=True), delay()) for number in range(size.streams)]
    jobs += [Job("whole answer", *generation(-number), delay()) for number in range(size.streams // 10)]
    for number in few:
        large = {"input": f"{number} " + "x" * rng.randint(size.largest_body // 20, size.largest_body)}
        jobs.append(Job("large body", "/v1/embeddings", large, delay()))
        wide = {"input": str(number), "dimensions": size.largest_body * 6 // 10}
        jobs.append(Job("slow reader", "/v1/embeddings", wide, delay(), size.slow_seconds))
        jobs.append(Job("probe", "/health", None, rng.uniform(0, size.busy_seconds + spread)))
    rng.shuffle(jobs)
    return jobs


def script_for(seed, size, crashes):
    """The stand-in's starts. With crashes, it runs out of memory until the second remedy, and then has its faults."""
    rng = random.Random(seed)
    step = {"plugin": "loaded", "backlog": size.backlog}
    if crashes:
        step |= {"short_of": GPU_OOM, "short_at": rng.randint(2, size.streams // 8), "remedies": 2}
    faults = [
        {**step, "fault": rng.choice([ENGINE_BUG, ENGINE_BUG, KILLED]), "fault_at": rng.randint(1, size.streams // 8)}
        for _ in range(size.faults * crashes)
    ]
    return [{**step, "busy": size.busy_seconds}, step, *faults, step]


@dataclass
class SoakRun:
    first_tries: list = field(default_factory=list)  # for each job, None if it was served, or else what went wrong
    problems: Counter = field(default_factory=Counter)  # of all tries
    starts: int = 0
    seconds: float = 0.0
    counts: dict | None = None  # the shield's
    stray_lines: list = field(default_factory=list)  # on stderr, without vguard's prefix

    @property
    def failed(self):
        return {number for number, problem in enumerate(self.first_tries) if problem}


def judge(job, data):
    """What is wrong with an answer of status 200, if anything."""
    if job.kind == "probe":
        return None
    if job.kind == "stream":
        got = read(data)
        if got.errors:
            return got.errors[0]["code"]
        is_right = got == read(b"".join(toy_model.events(job.body)))
    elif job.kind == "whole answer":
        is_right = json.loads(data)["choices"] == toy_model.answer(job.body)["choices"]
    else:
        crc = zlib.crc32(job.body["input"].encode())
        is_right = json.loads(data) == {"crc": crc, "data": "0" * job.body.get("dimensions", 0)}
    return None if is_right else "wrong answer"


async def try_once(session, url, job):
    try:
        async with session.request("POST" if job.body else "GET", url + job.path, json=job.body) as answer:
            data, hurry_at = bytearray(), time.monotonic() + job.slow_seconds
            while time.monotonic() < hurry_at and (piece := await answer.content.read(SLOW_RATE // 4)):
                data += piece
                await asyncio.sleep(len(piece) / SLOW_RATE)
            data += await answer.content.read()
    except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
        return type(error).__name__
    return judge(job, bytes(data)) if answer.status == 200 else f"status {answer.status}"


async def send(running, jobs, run, retries):
    """With `retries`, clients try until they are served, so that both runs keep the engine under load."""
    deadline = time.monotonic() + GIVE_UP_SECONDS
    up = asyncio.Event()

    async def watch_health():
        while running.process.poll() is None and time.monotonic() < deadline:
            if await try_once(session, running.url, Job("probe", "/health", None, 0)) is None:
                up.set()
                up.clear()
            await asyncio.sleep(0.2)
        up.set()

    async def client(job):
        await asyncio.sleep(job.delay)
        first = problem = await try_once(session, running.url, job)
        while problem:
            run.problems[problem] += 1
            if not retries or job.kind == "probe" or problem == "status 422":
                break
            await up.wait()
            if watcher.done():
                run.problems["never served"] += 1
                break
            problem = await try_once(session, running.url, job)
        return first

    timeout = aiohttp.ClientTimeout(total=GIVE_UP_SECONDS)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)  # the stand-in never closes an idle connection
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        watcher = asyncio.create_task(watch_health())
        run.first_tries = await asyncio.gather(*map(client, jobs))
        watcher.cancel()


def run_once(folder, seed, size, *, shield, limited, crashes):
    folder.mkdir(parents=True)
    standin, run = StandIn(folder / "vllm"), SoakRun()
    standin.script(*script_for(seed, size, crashes))
    guard = Guard(folder, standin.executable)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    limit = (size.open_files if limited else most,) * 2
    try:
        running = guard.serve(
            options=("--max-restarts", "10", *["--shield"] * shield),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limit),
        )
        running.wait_until_serving()
        began = time.monotonic()
        asyncio.run(send(running, jobs_for(seed, size), run, retries=crashes))
        run.seconds = time.monotonic() - began
        running.stop()
        run.starts, run.counts = len(standin.starts), running.status()["shield"]
        run.stray_lines = [line for line in running.stderr.splitlines() if not line.startswith("vguard:")]
    finally:
        guard.clean_up()
        standin.clean_up()
    return run


def compare(folder, seed, size, *, limited, crashes):
    """The direct run, the shielded run, and each way in which the shield did worse than it may."""
    direct, shielded = (
        run_once(folder / name, seed, size, shield=name == "shield", limited=limited, crashes=crashes)
        for name in ("direct", "shield")
    )
    complaints = [
        f"{count} times: {what}"
        for what in ("status 422", "wrong answer", "never served")
        if (count := shielded.problems[what])
    ]
    if shielded.starts > direct.starts:
        complaints.append(f"{shielded.starts} starts, and {direct.starts} without the shield")
    if shielded.stray_lines:
        complaints.append(f"a line without vguard's prefix: {shielded.stray_lines[0]}")
    if not crashes:
        if extra := shielded.failed - direct.failed:
            complaints.append(f"{len(extra)} failed only through the shield: {dict(shielded.problems)}")
        if any(shielded.counts.values()):
            complaints.append(f"the shield stepped in with no crash: {shielded.counts}")
    return direct, shielded, complaints
