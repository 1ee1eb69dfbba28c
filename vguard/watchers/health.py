"""Notices when vLLM begins to serve, and when `/health` says that its engine is dead."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterator

from vguard.aio import to_next_beat
from vguard.core.samples import Health
from vguard.engine.probes.health import ask_health
from vguard.launch.endpoint import address_of
from vguard.policy.death import DeathJudge
from vguard.policy.events import BeganServing, Died
from vguard.watchers.base import WatchContext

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
    with _losses([process.pid for process in engine.processes()]) as lost:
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


@contextlib.contextmanager
def _losses(pids: list[int]) -> Iterator[asyncio.Event]:
    """An event that is set the moment one of these processes ends. Never, on a kernel before 5.3."""
    loop, lost = asyncio.get_running_loop(), asyncio.Event()

    def on_end(fd: int) -> None:
        loop.remove_reader(fd)
        lost.set()

    with contextlib.ExitStack() as stack:
        for pid in pids[:MOST_WATCHED]:
            with contextlib.suppress(OSError, AttributeError):
                fd = os.pidfd_open(pid)
                stack.callback(os.close, fd)
                stack.callback(loop.remove_reader, fd)
                loop.add_reader(fd, on_end, fd)
        yield lost
