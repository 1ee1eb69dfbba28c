"""Reaps the orphans that fall to vguard as PID 1 or as a subreaper."""

import asyncio
import contextlib
import os

from vguard.aio import to_next_beat
from vguard.engine.process.descendants import become_subreaper
from vguard.host import procfs

# A zombie is left this long, so that the code which started the process can collect its exit status first.
REAP_DELAY = 1.0


async def reap_orphans() -> None:
    become_subreaper()
    waiting: set[tuple[int, int]] = set()
    while True:
        zombies = _zombies()
        for pid, _ in zombies & waiting:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        waiting = zombies
        await asyncio.sleep(REAP_DELAY if waiting else to_next_beat(REAP_DELAY))


def _zombies() -> set[tuple[int, int]]:
    try:
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return set()
    except ChildProcessError:
        return set()
    entries = filter(None, map(procfs.read_stat, procfs.all_pids()))
    return {(entry.pid, entry.born) for entry in entries if entry.zombie and entry.parent == os.getpid()}
