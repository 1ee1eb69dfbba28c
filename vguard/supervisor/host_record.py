"""What the host looked like while one start lived, and when it died."""

import asyncio
import time
from collections import deque
from dataclasses import replace

from vguard.core.failure import Cause, HostEvidence, Obstacle
from vguard.core.gpu import Gpu, Xid
from vguard.core.text import size
from vguard.host.gpu.monitor import GpuMonitor
from vguard.host.memory import oom_kills, shm_space

LOOK_BACK = 30  # notes, a second apart: vLLM can take this long to exit after its engine is killed
GPU_TIMEOUT = 2.0
RELEASE_TIMEOUT = 120.0
NOTICEABLE = 2**30


async def fresh_gpus(monitor: GpuMonitor) -> tuple[Gpu, ...]:
    asked = time.monotonic()
    monitor.refresh()
    while monitor.sampled_at < asked and not monitor.trouble and time.monotonic() - asked < GPU_TIMEOUT:
        await asyncio.sleep(0.005)
    return monitor.gpus


class HostRecorder:
    def __init__(self, monitor: GpuMonitor) -> None:
        self._monitor = monitor
        # An older kill in the same cgroup was somebody else's, or was survived.
        self._oom_kills: deque[int | None] = deque(maxlen=LOOK_BACK)
        self._shm: deque[tuple[int, int]] = deque(maxlen=5)
        self._samples: deque[tuple[Gpu, ...]] = deque(maxlen=10)
        self._used_before: dict[str, int] = {}
        self._most_used: dict[str, int] = {}
        self._pids_when_fullest: dict[str, set[int]] = {}
        self._xids_before_kill: tuple[Xid, ...] | None = None
        monitor.take_xids()  # they belong to the start before
        self.note()

    def began_with(self, gpus: tuple[Gpu, ...]) -> None:
        self._used_before = {gpu.uuid: gpu.used for gpu in gpus if gpu.used is not None}

    def note(self) -> None:
        self._oom_kills.append(oom_kills())
        if space := shm_space():
            self._shm.append(space)
        if gpus := self._monitor.gpus:
            self._samples.append(gpus)
        for gpu in gpus:
            if (used := gpu.used or 0) >= self._most_used.get(gpu.uuid, 0):
                self._most_used[gpu.uuid] = used
                self._pids_when_fullest[gpu.uuid] = {process.pid for process in gpu.processes}

    async def before_kill(self) -> None:
        """Killing ranks in the middle of a collective can raise Xids, which are no cause of the failure."""
        await fresh_gpus(self._monitor)
        self._xids_before_kill = self._monitor.take_xids()

    async def complete(self, host: HostEvidence) -> HostEvidence:
        """`host`, with what was seen of the host."""
        now = {gpu.uuid: gpu for gpu in await fresh_gpus(self._monitor)}
        # A dying engine frees its memory, so the fullest recent sample is the last one of its life.
        alive = max(reversed(self._samples), key=lambda gpus: sum(gpu.used or 0 for gpu in gpus), default=now.values())
        first, last = self._oom_kills[0], oom_kills()
        shm_free, shm_total = min(self._shm, default=(None, None))
        xids = self._monitor.take_xids()
        if self._xids_before_kill is not None:
            xids = tuple(dict.fromkeys((*self._xids_before_kill, *(xid for xid in xids if xid.is_hardware))))
        return replace(
            host,
            oom_kills=0 if first is None or last is None else max(0, last - first),
            shm_free=shm_free,
            shm_total=shm_total,
            gpus=tuple(
                replace(gpu, fault=now[gpu.uuid].fault, ecc_errors=now[gpu.uuid].ecc_errors) if gpu.uuid in now else gpu
                for gpu in alive
            ),
            xids=xids,
        )

    def unreleased(self, gpus: tuple[Gpu, ...]) -> Obstacle | None:
        """A GPU that this start filled and that has not emptied. Any clear fall counts: the rest is a neighbour's."""
        for gpu in gpus:
            before, most = self._used_before.get(gpu.uuid), self._most_used.get(gpu.uuid)
            if before is None or most is None or gpu.used is None or most - before < 2 * NOTICEABLE:
                continue
            # Leave out the memory of processes that came later: it would hide that the last start's was freed.
            known = self._pids_when_fullest[gpu.uuid]
            used = gpu.used - sum(process.used or 0 for process in gpu.processes if process.pid not in known)
            if used - gpu.preloaded > before + NOTICEABLE and used > most - NOTICEABLE:
                text = f"GPU {gpu.index} to free the last start's memory ({size(gpu.used)} in use)"
                return Obstacle(Cause.GPU_BUSY, text, RELEASE_TIMEOUT, "See what holds it with nvidia-smi.")
        return None
