"""Finds out whether the engine outlives the errors, deaths and stops in its log, which a client may have written."""

import asyncio
import contextlib
import logging

from vguard.core.launch import Launch
from vguard.core.samples import ProbeOutcome
from vguard.engine.probes.token_probe import TokenProbe
from vguard.releases.defaults import most_engines_or_servers
from vguard.watchers.base import WatchContext

log = logging.getLogger(__name__)

PROBE_INTERVAL = 1.0  # at least, however much is logged


async def probe_after_alarms(watch: WatchContext) -> None:
    """Asks for one token at once. A request that is sent after a line and then served proves the line harmless."""
    engine = watch.engine
    if watch.settings.hang_timeout == 0 or engine.endpoint.unprobeable or not _dies_as_one(engine.launch):
        return
    probe = TokenProbe(engine.client, engine.launch, engine.endpoint)
    loop, alarmed = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            loop.call_soon_threadsafe(alarmed.set)

    engine.log.on_alarm = wake
    asked_about = 0
    while True:
        alarmed.clear()
        if engine.log.alarms == asked_about:
            await alarmed.wait()
            continue
        asked_about = engine.log.alarms
        answer = await probe.ask()
        log.debug(f"one-token request after an error in the log: {answer.outcome.value} {answer.detail}".rstrip())
        if answer.outcome is ProbeOutcome.SERVED:
            engine.log.mark_alive(asked_about)
        await asyncio.sleep(PROBE_INTERVAL)


def _dies_as_one(launch: Launch) -> bool:
    """With several engines or API servers, the others go on serving for a moment after one has died."""
    return not launch.opaque and most_engines_or_servers(launch) == 1
