"""Reaps the orphans that fall to vguard as PID 1 or as a subreaper."""

import asyncio
import contextlib
import os

from vguard.aio import to_next_beat
from vguard.engine.process import procfs

# Children that vguard started itself are waited for by whoever started them, who wants the status.
OWNERS_TURN = 1.0


async def reap_orphans() -> None:
    procfs.become_subreaper()
    waiting: set[tuple[int, int]] = set()
    while True:
        zombies = _zombies()
        for pid, _ in zombies & waiting:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        waiting = zombies
        await asyncio.sleep(OWNERS_TURN if waiting else to_next_beat(OWNERS_TURN))


def _zombies() -> set[tuple[int, int]]:
    try:
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return set()
    except ChildProcessError:
        return set()
    entries = filter(None, map(procfs.read_stat, procfs.all_pids()))
    return {(entry.pid, entry.born) for entry in entries if entry.zombie and entry.parent == os.getpid()}
