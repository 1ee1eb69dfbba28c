"""Finds and signals the processes of one start. The keeper imports this, so it uses only the standard library."""

import contextlib
import ctypes
import os

from vguard.host.procfs import ProcessStat, all_pids, read_stat

PR_SET_CHILD_SUBREAPER = 36


class Descendants:
    """The processes of one start: all that descend from its keeper, or from a member seen before.

    The keeper is a subreaper, so a daemon cannot leave by losing its parent. Should the keeper itself be killed,
    remembered members and vLLM's session still tell its processes from the rest of the machine.
    """

    def __init__(self, keeper: int | None, members: dict[int, int] | None = None, session: int | None = None) -> None:
        self.keeper = keeper
        self.session = session
        self.born = members or {}  # start time by pid: a pid alone may have been reused
        self._unrelated: set[int] = set()

    def any_stopped(self) -> bool:
        """Whether a member that the last scan found is stopped. Far cheaper than another scan."""
        return any(entry and entry.stopped for entry in map(read_stat, self.born))

    def scan(self, *, thorough: bool = False) -> list[ProcessStat]:
        """The members, oldest first. Only a thorough scan reads again the pids that were found to be unrelated."""
        pids = all_pids()
        self._unrelated = set() if thorough else self._unrelated & pids
        entries = [entry for pid in pids - self._unrelated if (entry := read_stat(pid))]
        members = {entry.pid: entry for entry in entries if self.born.get(entry.pid) == entry.born}
        # A session's number is free for reuse once nobody is in it, so it counts only while a known member is.
        session = self.session if any(entry.session == self.session for entry in members.values()) else None
        while found := [
            entry
            for entry in entries
            if entry.pid not in members
            and (entry.parent == self.keeper or entry.parent in members or entry.session == session)
        ]:
            members.update((entry.pid, entry) for entry in found)
        # A process whose parent vanished during the scan may yet prove to be a member, so it is read again next time.
        seen = self._unrelated | {0} | {entry.pid for entry in entries}
        self._unrelated |= {entry.pid for entry in entries if entry.pid not in members and entry.parent in seen}
        self.born = {pid: entry.born for pid, entry in members.items()}
        return sorted(members.values(), key=lambda entry: (entry.born, entry.pid))


def send(entry: ProcessStat, number: int) -> None:
    """Signal a process, unless its pid has gone to another since it was seen."""
    now = read_stat(entry.pid)
    if now is not None and now.born == entry.born:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(entry.pid, number)


def become_subreaper() -> None:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
