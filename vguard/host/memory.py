"""The host's memory as this process's cgroup sees it (v1 and v2), and /dev/shm."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

PROC = Path("/proc/self")
_UNLIMITED = 2**60  # v1 writes "no limit" as a number near 2**63


def shm_space(folder: str = "/dev/shm") -> tuple[int, int] | None:
    """Free and total bytes."""
    try:
        stats = os.statvfs(folder)
    except OSError:
        return None
    if not stats.f_blocks:  # a tmpfs mounted without a limit
        return None
    return stats.f_bavail * stats.f_frsize, stats.f_blocks * stats.f_frsize


def oom_kills(proc: Path = PROC) -> int | None:
    """How many processes of this cgroup the kernel has killed for memory."""
    for folder in _cgroups(proc)[:1]:
        for name in ("memory.events", "memory.oom_control"):
            if match := re.search(r"^oom_kill (\d+)$", _read(folder / name), re.MULTILINE):
                return int(match[1])
    return None


def memory_limit(proc: Path = PROC) -> int | None:
    """The tightest limit of this cgroup and those above it."""
    return min((limit for folder in _cgroups(proc) if (limit := _limit(folder)) is not None), default=None)


def memory_room(proc: Path = PROC) -> int | None:
    """The bytes that are left until a cgroup or the host runs out. The page cache gives way, so it is room."""
    available = _figures(proc.parent / "meminfo").get("MemAvailable")
    rooms = [] if available is None else [available]
    for folder in _cgroups(proc):
        limit, used = _limit(folder), _number(folder, "memory.current", "memory.usage_in_bytes")
        if limit is not None and used is not None:
            stat = _figures(folder / "memory.stat")
            # In v1, only the totals include the cgroups below. Files in /dev/shm are on neither list.
            gives_way = ("active_file", "inactive_file", "slab_reclaimable")
            rooms.append(max(0, limit - used + sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in gives_way)))
    return min(rooms, default=None)


def memory_held(pids: Iterable[int], proc: Path = PROC) -> int:
    """By these processes, without the files that they map. What they share is counted once, by its largest user."""
    processes = [_figures(proc.parent / str(pid) / "status") for pid in pids]
    private = sum(one.get("RssAnon", 0) + one.get("VmSwap", 0) for one in processes)
    return private + max((one.get("RssShmem", 0) for one in processes), default=0)


def _limit(folder: Path) -> int | None:
    limit = _number(folder, "memory.max", "memory.limit_in_bytes")
    return limit if limit is not None and limit < _UNLIMITED else None


def _number(folder: Path, *names: str) -> int | None:
    return next((int(text) for name in names if (text := _read(folder / name)).isdecimal()), None)


def _figures(path: Path) -> dict[str, int]:
    """The lines like `anon 4096` or `RssAnon:  4 kB`, in bytes."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", _read(path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


def _cgroups(proc: Path) -> list[Path]:
    """The folder of this process's memory cgroup, then its visible parents."""
    try:
        return _find_cgroups(proc)
    except OSError:
        return []


@cache  # asked every second, and a process stays in its cgroup. A read that fails is not remembered
def _find_cgroups(proc: Path) -> list[Path]:
    paths = {}
    for line in (proc / "cgroup").read_text(errors="replace").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if "memory" in controllers.split(","):
            paths["cgroup"] = path
        elif not controllers:
            paths["cgroup2"] = path
    kind = "cgroup" if "cgroup" in paths else "cgroup2"  # a host with both keeps memory in v1
    if kind not in paths:
        return []
    for line in (proc / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or filesystem[:1] != [kind]:
            continue
        if kind == "cgroup" and "memory" not in filesystem[-1].split(","):
            continue
        root, top = Path(_unescaped(mount[3])), Path(_unescaped(mount[4]))
        own = Path(paths[kind])
        inside = own.relative_to(root) if own.is_relative_to(root) else Path()
        if ".." in inside.parts or not os.path.isdir(top / inside):
            inside = Path()  # a container that is told the host's path, but has its own cgroup mounted at the top
        return [top / part for part in (inside, *inside.parents)]
    return []


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
