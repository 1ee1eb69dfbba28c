"""How much data each process of a tree has moved. It may block, like all of /proc."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from vguard.engine.snapshot import look_at

ProcessKey = tuple[int, float]


@dataclass(frozen=True)
class Traffic:
    """Bytes since the process began."""

    read: int = 0  # by read calls, or by page faults on a mapped file
    written: int = 0  # its log included
    resident: int = 0  # the only trace of weights that stream from a socket into memory


def traffic_of(processes: Sequence[psutil.Process]) -> dict[ProcessKey, Traffic]:
    found = {}
    for look in look_at(processes):
        # Ray's daemons read /proc and write heartbeats whether the start moves or not.
        if look.role != "ray daemon":
            with contextlib.suppress(OSError, ValueError, IndexError):
                found[look.key] = _traffic(look.pid)
    return found


def _traffic(pid: int) -> Traffic:
    with open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
    major_faults, resident = int(fields[9]), int(fields[21])
    io: dict[str, int] = {}
    with contextlib.suppress(OSError), open(f"/proc/{pid}/io") as lines:  # some sandboxes do not offer it
        io = {name: int(count) for name, count in (line.split(":") for line in lines)}
    read = io.get("rchar", 0) + major_faults * mmap.PAGESIZE
    return Traffic(read, io.get("wchar", 0), resident * mmap.PAGESIZE)
