"""Notices when vLLM begins to serve, and when `/health` says that its engine is dead."""

import asyncio
import time

from vguard.engine.address import address_of
from vguard.engine.health import Health, ask_health
from vguard.supervisor.watch import Watch

STARTING_INTERVAL = 0.1
CALM_INTERVAL = 5  # seconds between probes with no sign of trouble; each one is a line in vLLM's access log
FAILURES_FOR_DEATH = 3
SILENCE_FOR_UP = 30.0


async def until_serving(watch: Watch) -> None:
    engine = watch.engine
    if engine.endpoint.unprobeable:
        return await _until_seemingly_up(watch)
    address = address_of(engine.endpoint)
    warned = False
    while True:
        if await ask_health(engine.client) is Health.WELL:
            if await engine.holds_socket():
                return None
            if not warned and await ask_health(engine.client) is Health.WELL:
                watch.say(f"{address} is answered by a process that vguard did not start; that does not count")
                warned = True
        await asyncio.sleep(1 if warned else STARTING_INTERVAL)


async def _until_seemingly_up(watch: Watch) -> None:
    engine = watch.engine
    knows_socket = engine.endpoint.listens and bool(engine.endpoint.uds or engine.endpoint.port)
    while True:
        if knows_socket:
            if await engine.holds_socket():
                return
        # A follower rank logs no last line of its start. It just falls silent, as it does while it has no leader.
        elif engine.log.is_up or (not watch.seen.awaits and time.monotonic() - engine.log.last_output > SILENCE_FOR_UP):
            return
        await asyncio.sleep(0.5)


async def until_dead(watch: Watch) -> str:
    """Returns why the engine is taken for dead. A lost process or a fatal line only brings the next probe forward."""
    engine = watch.engine
    failures = calm = 0
    alarms, pids = engine.log.alarms, {process.pid for process in engine.processes()}
    while True:
        await asyncio.sleep(1)
        before, pids = pids, {process.pid for process in engine.processes()}
        if alarms != engine.log.alarms or before - pids:
            alarms, calm = engine.log.alarms, -FAILURES_FOR_DEATH
        calm += 1
        if not failures and 0 < calm < CALM_INTERVAL:
            continue
        calm = min(calm, 0)
        health = await ask_health(engine.client)
        if health is Health.WELL:
            failures = 0
        elif health is Health.REFUSED or (health is Health.FAILING and await engine.holds_socket()):
            failures += 1
        if failures == FAILURES_FOR_DEATH:
            return f"vLLM {health.value}"
