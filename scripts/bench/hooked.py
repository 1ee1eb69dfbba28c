"""A server with vguard's hooks, but without the supervisor."""

import asyncio
import contextlib
import os
import subprocess
import sys
from collections.abc import AsyncIterator

import aiohttp
import psutil

from vguard.engine.hooks import RESUME, HookLink
from vguard.launch.edit import environment
from vguard.launch.read import read_command


@contextlib.asynccontextmanager
async def hooked_server(
    command: list[str], session: aiohttp.ClientSession
) -> AsyncIterator[tuple[psutil.Process, str]]:
    """Gives its process and the resume hook's key, once it answers on `session`."""
    hooks = HookLink([RESUME])
    env = environment(await hooks.open(read_command(command, os.environ, None)))
    quiet = subprocess.DEVNULL
    server = subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        while True:
            if server.poll() is not None:
                sys.exit(f"the server ended with status {server.returncode}; run it by hand: {' '.join(command)}")
            with contextlib.suppress(aiohttp.ClientError):
                async with session.get("http://localhost/health", raise_for_status=True):
                    break
            await asyncio.sleep(0.2)
        if "serve" in command and (why := hooks.why_not(RESUME)):
            sys.exit(why)
        yield psutil.Process(server.pid), hooks.resume_key
    finally:
        hooks.close()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, 9)
        server.wait()
