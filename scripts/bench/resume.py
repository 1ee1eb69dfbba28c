"""How the cost of resuming a stream grows with its length."""

import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

import aiohttp

from scripts.bench.effort import real_vllm
from scripts.bench.hooked import hooked_server
from scripts.bench.tables import Figures, table
from tests.support import ROOT
from vguard.releases.routes import CHAT
from vguard.shield.config import ServerTraits
from vguard.shield.streams.journal import ENTRIES, HEADER, StreamJournal
from vguard.shield.streams.stream import Stream, plan_for

LENGTHS = (7_500, 15_000, 30_000)
NEW_TOKENS = 3
URL = "http://localhost"


def request(tokens: int) -> bytes:
    fields = {"messages": [{"role": "user", "content": "Go on."}], "max_tokens": tokens + NEW_TOKENS, "temperature": 0}
    return json.dumps({**fields, "ignore_eos": True, "stream": True}).encode()


def peak_memory(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024


async def resume(session: aiohttp.ClientSession, key: str, first: bytes, repeated: bytes, tokens: int) -> Figures:
    """`first` is the entry that opens a journal, and `repeated` that of one token."""
    body = request(tokens)
    stream = Stream(plan_for(CHAT, body, ServerTraits(resume_key=key)), body)
    journal = stream.kept
    assert isinstance(journal, StreamJournal)
    journal.note(b",".join([first, *[repeated] * tokens]))

    def send() -> "aiohttp.client._RequestContextManager":
        length, data = journal.resume(body)
        headers = {HEADER: f"{key} {length}", "Content-Type": "application/json"}
        return session.post(URL + CHAT, data=data, headers=headers, raise_for_status=True)

    async with send() as answer:  # the client gets the made-up tokens, and the stream is cut after them
        stream.feed((await answer.read()).partition(ENTRIES)[0])
    stream.cut()
    size, began, first_event, cpu, new = journal.size, time.perf_counter(), None, 0.0, b""
    async with send() as answer:
        async for data in answer.content.iter_any():
            first_event, before = first_event or time.perf_counter(), time.process_time()
            new += stream.feed(data)
            cpu += time.process_time() - before
    assert first_event and stream.done and b'"finish_reason":"length"' in new and new.count(b"data:") <= NEW_TOKENS + 1
    return {"prefill": first_event - began, "replay": time.perf_counter() - first_event, "cpu": cpu, "journal": size}


async def measure() -> Figures:
    real, rows = real_vllm(), []
    with tempfile.TemporaryDirectory() as folder:
        model, path = f"{folder}/model", f"{folder}/socket"
        subprocess.run([real.python, ROOT / "tests/cpu_vllm/dictation/tiny_model.py", real.smol, model], check=True)
        command = [str(real.executable), "serve", model, *real.ARGS, "--max-model-len", "32768", "--uds", path]
        session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(path, force_close=True))
        async with session, hooked_server([*command, "--no-enable-prefix-caching"], session) as (server, key):
            headers = {HEADER: f"{key} 0", "Content-Type": "application/json"}
            async with session.post(URL + CHAT, data=request(0), headers=headers) as answer:
                opening = json.loads(b"[%b]" % (await answer.read()).removeprefix(ENTRIES).partition(b"\n")[0])[0]
            async with session.post(URL + "/tokenize", json={"prompt": " the"}) as answer:
                entry = [0, 0, [0, (await answer.json())["tokens"], " the"]]
            entries = [json.dumps(each, separators=(",", ":")).encode() for each in (opening, entry)]
            await resume(session, key, *entries, 100)
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
            idle = peak_memory(server.pid)
            for tokens in LENGTHS:
                figures = await resume(session, key, *entries, tokens)
                rows.append({"tokens": tokens, **figures, "memory": peak_memory(server.pid) - idle})
    return {"resume": rows}


def costs(figures: Figures) -> str:
    head = ("Tokens", "Prefill, s", "Replay, s", "API server, MiB more", "Shield, s of CPU", "Journal, KiB")
    return table(
        head,
        *(
            (
                f"{row['tokens']:,}",
                f"{row['prefill']:.1f}",
                f"{row['replay']:.2f}",
                f"{row['memory'] / 2**20:.0f}",
                f"{row['cpu']:.2f}",
                f"{row['journal'] / 2**10:.0f}",
            )
            for row in figures["resume"]
        ),
    )
