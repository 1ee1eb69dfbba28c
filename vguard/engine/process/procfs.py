"""Processes by descent and start time, read from /proc.

The keeper runs this without site-packages and should stay small, so it imports next to nothing.
"""

import os

PR_SET_CHILD_SUBREAPER = 36
PF_EXITING = 4


class ProcessStat:
    __slots__ = ("born", "exiting", "name", "parent", "pid", "session", "stopped", "zombie")

    def __init__(self, pid: int, stat: bytes) -> None:
        # The name may hold spaces and brackets; the fields follow the last closing one.
        head, _, tail = stat.rpartition(b")")
        fields = tail.split()
        self.pid = pid
        self.name = head.partition(b"(")[2].decode(errors="replace")
        self.stopped = fields[0] == b"T"
        self.zombie = fields[0] == b"Z"
        self.parent = int(fields[1])
        self.session = int(fields[3])
        self.exiting = bool(int(fields[6]) & PF_EXITING)  # set before its sockets close
        self.born = int(fields[19])


def read_stat(pid: int) -> ProcessStat | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return ProcessStat(pid, file.read(4096))
    except (OSError, IndexError):
        return None


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


class Descendants:
    """The processes of one start: all that descend from its keeper, or from a member seen before.

    The keeper is a subreaper, so a daemon cannot leave by losing its parent. Should the keeper itself be killed,
    remembered members and vLLM's session still tell the family from the rest of the machine.
    """

    def __init__(self, keeper: int | None, members: dict[int, int] | None = None, session: int | None = None) -> None:
        self.keeper = keeper
        self.session = session
        self.born = members or {}  # start time by pid: a pid alone may have been reused
        self._strangers: set[int] = set()

    def any_stopped(self) -> bool:
        """Of the members that the last scan found. Far cheaper than another scan."""
        return any(entry and entry.stopped for entry in map(read_stat, self.born))

    def scan(self, *, thorough: bool = False) -> list[ProcessStat]:
        """The members, oldest first. A stranger never becomes one, so only a thorough scan reads those again."""
        pids = all_pids()
        self._strangers = set() if thorough else self._strangers & pids
        entries = [entry for pid in pids - self._strangers if (entry := read_stat(pid))]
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
        # One whose parent vanished during the scan is still undecided.
        seen = self._strangers | {0} | {entry.pid for entry in entries}
        self._strangers |= {entry.pid for entry in entries if entry.pid not in members and entry.parent in seen}
        self.born = {pid: entry.born for pid, entry in members.items()}
        return sorted(members.values(), key=lambda entry: (entry.born, entry.pid))


def send(entry: ProcessStat, number: int) -> None:
    """Signal a process, unless its pid has gone to another since it was seen."""
    now = read_stat(entry.pid)
    if now is not None and now.born == entry.born:
        try:  # noqa: SIM105
            os.kill(entry.pid, number)
        except (ProcessLookupError, PermissionError):
            pass


def become_subreaper() -> None:
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
