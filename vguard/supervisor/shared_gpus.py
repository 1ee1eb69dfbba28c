"""Warns of other instances that claim this one's GPUs. Sharing can be meant, so nothing is ever refused for it."""

import asyncio
import logging
import os
from functools import partial

from vguard.aio import in_thread, to_next_beat
from vguard.core.text import ranges
from vguard.store import discovery
from vguard.store.instance import InstanceStore

log = logging.getLogger(__name__)

INTERVAL = 5.0
ADVICE = "Give each its own GPUs with CUDA_VISIBLE_DEVICES, or keep the sum of their --gpu-memory-utilization below 1."


async def warn_of_shared_gpus(store: InstanceStore) -> None:
    """Runs until cancelled. Looking again and again is how the earlier of two instances hears of the later one."""
    while store.document is None:
        await asyncio.sleep(0.1)
    told: set[tuple[str, str]] = set()
    while True:
        if claimed := [discovery.ClaimedGpu(**gpu) for gpu in store.document["claimed_gpus"]]:
            for name, indexes in await in_thread(partial(discovery.other_claims, store.folder, claimed, os.environ)):
                if (name, gpus := ranges(indexes)) not in told:
                    told.add((name, gpus))
                    log.warning(f"warning: the instance {name} also claims GPU {gpus}. {ADVICE}")
        await asyncio.sleep(to_next_beat(INTERVAL))
