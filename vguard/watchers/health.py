"""Notices when vLLM begins to serve, and when `/health` says that its engine is dead."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from vguard.aio import to_next_beat
from vguard.core.samples import Health
from vguard.engine.probes.health import ask_health
from vguard.engine.process.exits import watch_exits
from vguard.launch.endpoint import address_of
from vguard.policy.death import DeathJudge
from vguard.policy.events import BeganServing, Died
from vguard.watchers.base import ProcessLoss, WatchContext

log = logging.getLogger(__name__)

STARTING_INTERVAL = 0.1
MOST_WATCHED = 128  # the oldest processes, a descriptor each
SILENCE_FOR_UP = 30.0


async def watch_health(watch: WatchContext, on_first_answer: Callable[[], Awaitable[None]]) -> None:
    engine = watch.engine
    while True:  # there is a second round only in observe mode, which leaves a dead engine alone
        await _until_serving(watch)
        if not engine.has_served:
            await on_first_answer()
        watch.report(BeganServing(engine.log.figures, time.time()))
        if engine.endpoint.unprobeable:
            return
        watch.report(Died(await _until_dead(watch)))


async def _until_serving(watch: WatchContext) -> None:
    engine = watch.engine
    if engine.endpoint.unprobeable:
        return await _until_seemingly_up(watch)
    address = address_of(engine.endpoint)
    warned = False
    while True:
        if await ask_health(engine.client) is Health.WELL:
            if await engine.holds_socket():
                return await _until_other_ranks_answer(watch)
            if not warned and await ask_health(engine.client) is Health.WELL:
                log.warning(f"{address} is answered by a process that vguard did not start; that does not count")
                warned = True
        await asyncio.sleep(1 if warned else STARTING_INTERVAL)


async def _until_other_ranks_answer(watch: WatchContext) -> None:
    """Once they all have, vLLM itself ends when one of them dies."""
    for client in list(watch.engine.clients.values())[1:]:
        while await ask_health(client) is not Health.WELL:
            await asyncio.sleep(STARTING_INTERVAL)


async def _until_seemingly_up(watch: WatchContext) -> None:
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


async def _until_dead(watch: WatchContext) -> str:
    """Returns why the engine is taken for dead."""
    engine = watch.engine
    judge = DeathJudge(engine.log.alarms, time.monotonic())
    lost = asyncio.Event()

    def on_exit(pid: int, status: int | None) -> None:
        lost.set()
        if pid != engine.pid:
            watch.seen.losses.append(ProcessLoss(time.monotonic(), status))

    with watch_exits([process.pid for process in engine.processes()[:MOST_WATCHED]], on_exit):
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(lost.wait(), to_next_beat(judge.pause(time.monotonic())))
            judge.saw(time.monotonic(), engine.log.alarms, lost.is_set())
            lost.clear()
            if judge.is_due(time.monotonic()):
                health = await ask_health(engine.client)
                if health is Health.FAILING and not await engine.holds_socket():
                    health = Health.UNCLEAR
                log.debug(f"/health: vLLM {health.value}")
                if judge.is_dead(time.monotonic(), health):
                    await engine.tree.await_status()
                    return f"vLLM {health.value}"
