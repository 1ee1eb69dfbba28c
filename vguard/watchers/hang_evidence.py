"""Gathers what a person needs to understand a hang, before the kill destroys it."""

import asyncio

from vguard.aio import in_thread
from vguard.engine.process import snapshot
from vguard.watchers.base import WatchContext

# Each second here is a second of outage.
_SECONDS = 3.0


async def gather_evidence(watch: WatchContext) -> tuple[str, ...]:
    """Never fails: a hang is dealt with even if nothing can be learnt about it."""
    processes, launch = watch.engine.processes(), watch.engine.launch
    states = asyncio.create_task(in_thread(lambda: snapshot.describe_processes(processes)))
    stacks = asyncio.create_task(
        in_thread(lambda: snapshot.describe_stacks(processes, snapshot.find_py_spy(launch), _SECONDS))
    )
    try:
        done, _ = await asyncio.wait((states, stacks), timeout=_SECONDS + 1)
    finally:
        states.cancel()
        stacks.cancel()

    def lines(job: "asyncio.Task[list[str]]", what: str) -> list[str]:
        if job not in done:
            return [f"no {what}: reading them took too long"]
        return [f"no {what}: {job.exception()!r}"] if job.exception() else job.result()

    gpus = snapshot.describe_gpus(watch.gpus.gpus) or [f"no GPU figures: {watch.gpus.trouble or 'none were read'}"]
    return (*lines(states, "process states"), *gpus, *lines(stacks, "Python stacks"))
