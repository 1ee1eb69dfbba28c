"""Follows the host memory of a serving vLLM.

Growth is measured on this start's own processes, so a second start or a neighbour in the cgroup only takes room.
"""

import asyncio

from vguard.aio import to_next_beat
from vguard.core.samples import MemoryUse
from vguard.core.status import WarningKind
from vguard.host.memory import memory_held, memory_room
from vguard.policy.leak import PERIOD, LeakJudge
from vguard.watchers.base import WatchContext

_READINGS = 6  # in a period


async def watch_host_memory(watch: WatchContext) -> None:
    judge, seen = LeakJudge(), watch.seen
    while True:
        if (room := memory_room()) is not None:
            held = memory_held(process.pid for process in watch.engine.processes())
            requests = seen.load.running + seen.load.waiting if seen.load else 0
            judge.saw(watch.clock(), MemoryUse(held, room, requests))
            seen.leak = judge.leak
            watch.set_warning(WarningKind.HOST_MEMORY_GROWING, judge.warning)
        await asyncio.sleep(to_next_beat(PERIOD / _READINGS))
