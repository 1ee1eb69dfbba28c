"""Follows how busy a serving vLLM is. It asks vLLM nothing: the hang watcher reads the metrics."""

import asyncio

from vguard.aio import to_next_beat
from vguard.policy.load import LoadMeter
from vguard.watchers.base import WatchContext

_TICK = 1.0


async def watch_load(watch: WatchContext) -> None:
    meter, seen = LoadMeter(), watch.seen
    while True:
        seen.load = meter.measure(watch.clock(), seen.scrapes)
        await asyncio.sleep(to_next_beat(_TICK))
