"""vguard with its shield, around real vLLM with the tiny model that takes dictation."""

import contextlib
import json
import os
import subprocess
from dataclasses import dataclass, field

import aiohttp
import psutil
from aiohttp import web

from tests.support import ROOT
from tests.support.guard import Guard
from tests.support.real import START_TIMEOUT
from vguard.shield.config import ServerTraits
from vguard.shield.protocol.errors import ShieldError
from vguard.shield.streams.journal import HEADER
from vguard.shield.streams.stream import Stream, plan_for

DICTATION = ROOT / "tests/cpu_vllm/dictation"


@contextlib.contextmanager
def serving(folder, real, *arguments, sees=False, options=()):
    model, guard = folder / "model", Guard(folder, real.executable)
    subprocess.run([real.python, DICTATION / "tiny_model.py", real.smol, model, *["--sees"] * sees], check=True)
    path = os.pathsep.join(filter(None, (str(DICTATION), os.environ.get("PYTHONPATH"))))
    env = {**real.QUICK, "PYTHONPATH": path, "DICTATION_MODEL": model, "DICTATION_HOLD": folder / "hold"}
    try:
        arguments = (*real.ARGS, "--served-model-name", "m", *arguments)
        running = guard.serve(*arguments, options=("--shield", *options), model=model, env=env)
        running.wait_until_serving(timeout=START_TIMEOUT)
        yield running
    finally:
        guard.clean_up()


def behind_the_shield(running):
    """A session with vLLM itself, and the key that the shield has for it."""
    vllm = psutil.Process(running.status()["vllm_pid"])
    words, key = vllm.cmdline(), json.loads(vllm.environ()["VGUARD_HOOKS"])["resume_key"]
    last = dict(word.split("=", 1) for word in words if "=" in word)  # as vguard writes its changes
    timeout = aiohttp.ClientTimeout(total=900)
    if "--uds" in last:
        connector = aiohttp.UnixConnector(last["--uds"], force_close=True)
        return aiohttp.ClientSession("http://localhost", connector=connector, timeout=timeout), key
    connector = aiohttp.TCPConnector(force_close=True)
    return aiohttp.ClientSession(f"http://127.0.0.1:{last['--port']}", connector=connector, timeout=timeout), key


@dataclass
class Carried:
    events: list = field(default_factory=list)  # that vLLM wrote for the last send, with the hook's lines
    journals: list = field(default_factory=list)  # at each cut


class Cutter:
    """Does the shield's part against a living vLLM, so that a cut can fall anywhere and costs no start.

    The header `Cuts: NAME 3 10` hangs up on vLLM inside its fourth event, and then inside the eleventh of its second
    answer.
    """

    def __init__(self, session, key):
        self.session, self.key, self.carried = session, key, {}
        self.tamper = lambda body: body

    async def handle(self, request):
        name, *cuts = request.headers["Cuts"].split()
        body, response = await request.read(), web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        stream = Stream(plan_for(request.path, body, ServerTraits(resume_key=self.key)), body)
        carried = self.carried[name] = Carried()
        length, data = 0, body
        try:
            for cut in [*map(int, cuts), None]:
                headers = {HEADER: f"{self.key} {length}", "Content-Type": "application/json"}
                async with self.session.post(request.path, data=data, headers=headers) as answer:
                    if answer.status != 200:
                        return web.Response(status=answer.status, body=await answer.read())
                    await response.prepare(request)
                    if await self._pass(answer, response, stream, cut, carried):
                        return response
                stream.cut()
                if ending := stream.kept.ending():
                    await response.write(ending)
                    return response
                if reason := stream.obstacle():
                    raise ShieldError(502, "stream_interrupted", reason)
                length, data = stream.kept.resume(body)
                carried.journals.append(json.loads(b"[%b]" % data[:length]))
                data = self.tamper(data)
        except ShieldError as failure:
            await response.write(failure.event(request.path))
        return response

    async def _pass(self, answer, response, stream, cut, carried):
        """Whether the stream is complete."""
        carried.events, unread = [], b""
        async for data in answer.content.iter_any():
            *events, unread = (unread + data).split(b"\n\n")
            for event in events:
                if len(carried.events) == cut:
                    assert stream.feed(event[: len(event) // 2]) == b""
                    return stream.done
                carried.events.append(event)
                passed = stream.feed(event + b"\n\n") + (stream.release() if stream.sign else b"")
                assert b": vguard" not in passed
                with contextlib.suppress(ConnectionError):  # a client hangs up at the last event
                    await response.write(passed)
        stream.rest()
        return True


@contextlib.asynccontextmanager
async def cutting(running):
    session, key = behind_the_shield(running)
    cutter = Cutter(session, key)
    runner = web.ServerRunner(web.Server(cutter.handle, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield cutter, f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
        await session.close()
