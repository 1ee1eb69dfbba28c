"""What the processes of a tree are doing. All of it may block: /proc waits for a process that is stuck in a driver."""

import contextlib
import mmap
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import psutil

from vguard.core.gpu import Gpu
from vguard.core.launch import Launch
from vguard.core.samples import CpuUse, ProcessIo, ProcessKey, StoppedProcess
from vguard.core.text import size
from vguard.host.procfs import ProcessStat, read_stat

Role = Literal["engine", "compiler", "compiler pool", "ray daemon", "other"]

_COMPILER = re.compile(
    r"(.*-)?(nvcc|cicc|ptxas|cudafe\+\+|fatbinary|nvlink|hipcc|ninja|cc1|cc1plus|cc|c\+\+|gcc|g\+\+|clang|clang\+\+|ld)"
    r"(-[\w.]+)?"
)
_RAY_DAEMON = re.compile(r"/(raylet|gcs_server)\b|ray::IDLE|/ray/(dashboard|_private|autoscaler)/|ray-dashboard")
_MOST_PROCESSES, _MOST_STACKS, _MOST_STACK_LINES = 64, 10, 60


@dataclass(frozen=True)
class ProcessSnapshot:
    key: tuple[int, float]  # pid and start time
    name: str  # never the arguments, which may hold secrets
    role: Role
    state: str
    cpu_seconds: float

    @property
    def pid(self) -> int:
        return self.key[0]

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"


def role_of(name: str, words: Sequence[str]) -> Role:
    program = os.path.basename(words[0]) if words else name
    head = " ".join(words[:3])
    if _COMPILER.fullmatch(program):
        return "compiler"
    if "compile_worker" in head:
        return "compiler pool"
    if _RAY_DAEMON.search(head):
        return "ray daemon"
    if "resource_tracker" not in head and ("::" in program or program.lower().startswith(("python", "vllm"))):
        return "engine"
    return "other"


def look_at(processes: Sequence[psutil.Process]) -> list[ProcessSnapshot]:
    snapshots = []
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            # An object of this thread's own, since `oneshot` holds a lock for as long as a read blocks.
            own = psutil.Process(process.pid)
            with own.oneshot():
                words, name, times = own.cmdline(), own.name(), own.cpu_times()
                title = words[0][:60] if words and "::" in words[0] else name
                key = (own.pid, own.create_time())
                snapshots.append(
                    ProcessSnapshot(key, title, role_of(name, words), own.status(), times.user + times.system)
                )
    return snapshots


def stopped_process(
    snapshots: Sequence[ProcessSnapshot], before: Sequence[ProcessSnapshot] = ()
) -> StoppedProcess | None:
    """An engine process that a signal has stopped. One that a profiler or a debugger has paused does not count.

    Nor does one that was stopped at the look `before` too and has run since: that is how cpulimit slows a process down.
    """
    spent = {look.key: look.cpu_seconds for look in before if look.state == psutil.STATUS_STOPPED}
    engines = [snapshot for snapshot in snapshots if snapshot.role == "engine"]
    stopped = [look for look in engines if look.state == psutil.STATUS_STOPPED]
    stopped = [look for look in stopped if look.cpu_seconds <= spent.get(look.key, look.cpu_seconds)]
    return StoppedProcess(str(stopped[0]), len(stopped) == len(engines)) if stopped else None


def is_compiling(before: Sequence[ProcessSnapshot], now: Sequence[ProcessSnapshot]) -> bool:
    """Torch's pool of compile workers stays for the engine's whole life, so it counts only while it uses the CPU."""
    spent = {snapshot.key: snapshot.cpu_seconds for snapshot in before}
    return any(
        snapshot.role == "compiler"
        or (snapshot.role == "compiler pool" and snapshot.cpu_seconds - spent.get(snapshot.key, 0) > 0.05)
        for snapshot in now
    )


def cpu_use(
    before: Sequence[ProcessSnapshot], now: Sequence[ProcessSnapshot], over: float, engines: Collection[int]
) -> CpuUse:
    """The API server is vLLM's oldest process, or those with that title. It may hold the engine too.

    Behind a wrapper it is neither. So where the pids of the `engines` are known, the others' work counts as its own.
    """
    spent = {look.key: look.cpu_seconds for look in before}
    used = {look: look.cpu_seconds - spent.get(look.key, 0.0) for look in now}
    oldest = min((look for look in now if look.role == "engine"), key=lambda look: look.key[::-1], default=None)
    api_servers = {look for look in now if look is oldest or "APIServer" in look.name}
    engine = [seconds for look, seconds in used.items() if look not in api_servers] or list(used.values())
    if engines:
        api_servers |= {look for look in now if look.role in ("engine", "other") and look.pid not in engines}
    return CpuUse(over, sum(used[look] for look in api_servers), sum(engine))


def describe_processes(processes: Sequence[psutil.Process], over: float = 0.3) -> list[str]:
    began, spent = time.monotonic(), {snapshot.key: snapshot.cpu_seconds for snapshot in look_at(processes)}
    time.sleep(over)
    snapshots, elapsed = look_at(processes), time.monotonic() - began
    lines = []
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.role != "engine")[:_MOST_PROCESSES]:
        share = (snapshot.cpu_seconds - spent.get(snapshot.key, snapshot.cpu_seconds)) / elapsed
        lines.append(
            f"{snapshot}: {snapshot.state}{_waits_in(snapshot)}, CPU time {snapshot.cpu_seconds:.1f} s, now {share:.0%}"
        )
    return lines


def _waits_in(snapshot: ProcessSnapshot) -> str:
    with contextlib.suppress(OSError):
        if (
            snapshot.state == psutil.STATUS_DISK_SLEEP
            and (call := Path(f"/proc/{snapshot.pid}/wchan").read_text()) != "0"
        ):
            return f" in {call}"
    return ""


def describe_gpus(gpus: Sequence[Gpu]) -> list[str]:
    lines = []
    for gpu in gpus:
        facts = [
            gpu.fault,
            None if gpu.utilization is None else f"{gpu.utilization}% busy",
            None if gpu.used is None or gpu.total is None else f"{size(gpu.used)} of {size(gpu.total)} used",
            None if gpu.temperature is None else f"{gpu.temperature} C",
        ]
        lines.append(f"GPU {gpu.index}: {', '.join(filter(None, facts)) or 'no figures'}")
    return lines


def find_py_spy(launch: Launch) -> str | None:
    beside = [os.path.dirname(program) for program in (*launch.program[:1], sys.executable)]
    return shutil.which("py-spy", path=os.pathsep.join(filter(None, [*beside, launch.env.get("PATH")])))


def describe_stacks(processes: Sequence[psutil.Process], py_spy: str | None, timeout: float) -> list[str]:
    if py_spy is None:
        return ["no Python stacks: py-spy is not installed"]
    snapshots = [snapshot for snapshot in look_at(processes) if snapshot.role == "engine"]
    snapshots = sorted(snapshots, key=lambda snapshot: snapshot.state != psutil.STATUS_STOPPED)[:_MOST_STACKS]
    with ThreadPoolExecutor(_MOST_STACKS) as pool:
        return [line for stack in pool.map(partial(_stack, py_spy, timeout), snapshots) for line in stack]


def _stack(py_spy: str, timeout: float, snapshot: ProcessSnapshot) -> list[str]:
    # Without --nonblocking, py-spy would pause the process, and wait for ever for one that cannot be paused.
    command = [py_spy, "dump", "--nonblocking", "--pid", str(snapshot.pid)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [
            f"no stack of {snapshot}: py-spy {'did not finish' if not isinstance(error, OSError) else 'does not run'}"
        ]
    # Its heading repeats the command line, so everything before the first thread is dropped.
    text = done.stdout.decode(errors="replace")
    if (start := text.find("\nThread ")) < 0:
        denied = b"ermission" in done.stderr + done.stdout
        return [f"no stack of {snapshot}: py-spy {'needs CAP_SYS_PTRACE' if denied else 'could not read it'}"]
    return [
        f"stack of {snapshot}:",
        *(f"  {line[:200]}" for line in text[start + 1 :].splitlines()[:_MOST_STACK_LINES]),
    ]


def traffic_of(processes: Sequence[psutil.Process]) -> dict[ProcessKey, ProcessIo]:
    found = {}
    for snapshot in look_at(processes):
        # Ray's daemons read /proc and write heartbeats whether the start moves or not.
        if snapshot.role != "ray daemon" and (stat := read_stat(snapshot.pid)):
            with contextlib.suppress(ValueError):
                found[snapshot.key] = _traffic(stat)
    return found


def _traffic(stat: ProcessStat) -> ProcessIo:
    io: dict[str, int] = {}
    with contextlib.suppress(OSError), open(f"/proc/{stat.pid}/io") as lines:  # some sandboxes do not offer it
        io = {name: int(count) for name, count in (line.split(":") for line in lines)}
    read = io.get("rchar", 0) + stat.major_faults * mmap.PAGESIZE
    return ProcessIo(read, io.get("wchar", 0), stat.resident_pages * mmap.PAGESIZE)
