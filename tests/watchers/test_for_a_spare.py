"""What the watchers tell a supervisor that keeps a hot spare, around the stand-in."""

import asyncio
import os
import time

import pytest

from tests.support import free_port
from vguard.core.samples import Health
from vguard.engine.engine import Engine
from vguard.engine.output.outlet import Outlets
from vguard.engine.probes.health import ask_health
from vguard.host.gpu.monitor import GpuMonitor
from vguard.launch.read import read_serve
from vguard.releases.known import NEWEST
from vguard.settings import Settings
from vguard.watchers.base import Observations, WatchContext
from vguard.watchers.canary import watch_output
from vguard.watchers.hang import watch_hangs


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


def watched(standin, settings, story):
    """Runs `story(watch, doubts)` while the watchers run. They must report no death."""
    words = ["m", "--host", "127.0.0.1", "--port", str(free_port())]
    launch, doubts, deaths = read_serve(str(standin.executable), words, os.environ, NEWEST), [], []

    async def run():
        engine = await Engine.start(launch, Outlets())
        while await ask_health(engine.client) is not Health.WELL:
            await asyncio.sleep(0.02)
        given = (engine, settings, GpuMonitor(launch), Observations(), time.monotonic, deaths.append)
        watch = WatchContext(*given, doubt=doubts.append, has_spare=lambda: True)
        jobs = [asyncio.create_task(watcher(watch)) for watcher in (watch_hangs, watch_output)]
        try:
            await story(watch, doubts)
        finally:
            for job in jobs:
                job.cancel()
            await engine.wait_until_gone(60, kill=True)
            await engine.close()

    asyncio.run(asyncio.wait_for(run(), 120))
    assert deaths == []


@pytest.mark.lengthy
def test_doubt_is_told_when_it_begins_and_when_it_ends(standin):
    async def story(watch, doubts):
        await until(lambda: any(trip.was_served for trips in watch.seen.canaries.values() for trip in trips))
        frozen = asyncio.create_task(watch.engine.client.post("/stop_profile", timeout=None))
        await until(lambda: doubts)
        standin.release()
        await frozen
        await until(lambda: len(doubts) == 2)
        assert "no progress" in doubts[0]
        assert doubts[1] is None

    standin.script({"plugin": "hangs"})
    watched(standin, Settings(), story)
