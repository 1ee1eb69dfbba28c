"""Warns of trouble on the GPUs of a serving engine. It never ends one: a GPU that matters takes its engine with it."""

import asyncio
import logging
import time

from vguard.aio import to_next_beat
from vguard.policy.gpu import GpuWarnings
from vguard.releases.defaults import extensible_kv_cache
from vguard.watchers.base import WatchContext

log = logging.getLogger(__name__)

_TICK = 2.0


async def watch_gpus(watch: WatchContext) -> None:
    monitor, warnings = watch.gpus, GpuWarnings(extensible_cache=extensible_kv_cache(watch.engine.launch))
    # A sample from before vLLM served would make the rest of its start look like growth.
    judged = time.monotonic()
    placed: set[int] | None = None
    tree: set[int] = set()
    monitor.refresh()
    while True:
        trouble = monitor.trouble
        if trouble and trouble not in monitor.announced:
            monitor.announced.add(trouble)
            log.warning(f"the GPUs are not watched: {trouble}")
        elif not trouble and monitor.announced and monitor.readings:
            monitor.announced.clear()
            log.info("the GPUs are watched again")
        lines = warnings.of_xids(watch.clock(), monitor.take_news())
        if monitor.sampled_at > judged:
            judged = monitor.sampled_at
            # The tree is scanned again only when the GPUs show a process that has not been placed yet.
            if (users := {process.pid for gpu in monitor.gpus for process in gpu.processes}) != placed:
                placed, tree = users, {process.pid for process in watch.engine.processes()}
            lines += warnings.of_readings(watch.clock(), monitor.readings, tree)
        for line in lines:
            log.warning(f"warning: {line}")
        await asyncio.sleep(to_next_beat(_TICK))
