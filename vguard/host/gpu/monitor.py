"""Samples the GPUs of a launch in the background, so that nobody else waits for the driver."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

from vguard.aio import start_thread
from vguard.core.gpu import Gpu, Xid
from vguard.core.launch import Launch
from vguard.core.samples import GpuReading
from vguard.host.gpu.nvml import NoDriver, Nvml, NvmlBlocked, ReaderNotStarted
from vguard.host.gpu.nvml_messages import NEEDS_RESET
from vguard.host.gpu.selection import GpusUnknown, used_gpus, visible_devices

T = TypeVar("T")

_LONGEST_PAUSE = 300.0
_BLOCKED_READER_TIMEOUT = 60.0
_INTERVALS_FOR_A_RESET = 3
# An engine can finish the work that it had queued after the Xid that will end it.
_XID_SURVIVED_AFTER = 60.0


class GpuMonitor:
    """No method or attribute blocks. Where it is not known which GPUs vLLM uses, all visible ones are sampled."""

    def __init__(self, launch: Launch, interval: float = 5.0, timeout: float = 10.0) -> None:
        self.readings: tuple[GpuReading, ...] = ()  # empty while there is trouble: old figures would mislead
        self.sampled_at = 0.0  # monotonic time at which the latest sample was asked for
        self.trouble: str | None = None  # completes "the GPUs cannot be seen: ..."
        self.announced: set[str] = set()  # warnings already given, not to be repeated after a restart of vLLM
        self._launch, self._interval, self._timeout = launch, interval, timeout
        self._unexplained: deque[tuple[float, Xid]] = deque(maxlen=256)
        self._unannounced: deque[Xid] = deque(maxlen=256)
        self._lock = threading.Lock()
        self._wake, self._stopped = threading.Event(), threading.Event()
        self._nvml: Nvml | None = None

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(reading.gpu for reading in self.readings)

    def start(self) -> None:
        start_thread("the NVML reader", self._run)

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()
        if self._nvml is not None:
            self._nvml.kill()

    def refresh(self) -> None:
        """Ask for a sample now. It has arrived, with its Xids, once `sampled_at` is later than this call."""
        self._wake.set()

    def take_xids(self) -> tuple[Xid, ...]:
        """For a diagnosis: those since the last call that the engine is not known to have survived."""
        with self._lock:
            xids = tuple(dict.fromkeys(xid for _, xid in self._unexplained))
            self._unexplained.clear()
        return xids

    def take_news(self) -> tuple[Xid, ...]:
        """For warnings: every Xid since the last call."""
        with self._lock:
            xids = tuple(self._unannounced)
            self._unannounced.clear()
        return xids

    def mark_alive(self, survived_after: float = _XID_SURVIVED_AFTER) -> None:
        """The engine has just been proved to work, so an old Xid must not be blamed for its next failure."""
        with self._lock:
            while self._unexplained and self._unexplained[0][0] <= time.monotonic() - survived_after:
                self._unexplained.popleft()

    def _record(self, xid: Xid) -> None:
        with self._lock:
            # Repeats are kept once, so that a flood of one code cannot push an earlier Xid out of the queue.
            self._unexplained = deque((seen for seen in self._unexplained if seen[1] != xid), maxlen=256)
            self._unexplained.append((time.monotonic(), xid))
            if xid not in self._unannounced:
                self._unannounced.append(xid)

    def _run(self) -> None:
        """Replaces each reader that fails. The pause doubles, and starts afresh after a reader that lasted long."""
        pause = self._interval
        while not self._stopped.is_set():
            began = time.monotonic()
            try:
                self._nvml = Nvml(self._launch.env, self._record)
                self._sample(self._nvml)
                pause = _INTERVALS_FOR_A_RESET * self._interval
            except NoDriver as error:
                self._note_trouble(str(error))
                pause = _LONGEST_PAUSE
            except ReaderNotStarted as error:
                self._note_trouble(str(error))
                pause = self._interval  # a try costs nothing, and does not touch the driver
            except Exception as error:
                if not self._stopped.is_set():
                    self._note_trouble(str(error) if isinstance(error, GpusUnknown) else f"NVML failed: {error!r}")
            # A reader that is stuck in the kernel cannot be killed. A new one would get stuck too, so wait for it.
            while self._nvml is not None and not self._nvml.close() and not self._stopped.wait(self._timeout):
                pass
            if time.monotonic() - began > _LONGEST_PAUSE:
                pause = self._interval
            self._stopped.wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _sample(self, nvml: Nvml) -> None:
        """Returns when a GPU is ready for its reset, which the driver refuses while any process has the GPU open."""
        visible = visible_devices(self._launch, self._with_timeout(nvml.devices))
        devices = used_gpus(self._launch, visible) or visible
        if not devices:
            raise GpusUnknown("none is visible to this launch")
        while not self._stopped.is_set():
            asked_at = time.monotonic()
            self.readings = self._with_timeout(partial(nvml.read, devices))
            self.trouble, self.sampled_at = None, asked_at
            if any(gpu.fault == NEEDS_RESET and not gpu.processes for gpu in self.gpus):
                return
            self._wake.wait(self._interval)
            self._wake.clear()

    def _with_timeout(self, ask: Callable[[float], T]) -> T:
        # The timeout is split in two, so that a pause of vguard itself, which uses up one wait, is not blamed on NVML.
        twice = Retrying(retry=retry_if_exception_type(NvmlBlocked), stop=stop_after_attempt(2), reraise=True)
        try:
            return twice(ask, self._timeout / 2)
        except NvmlBlocked as error:
            self._note_trouble(str(error))
        return ask(_BLOCKED_READER_TIMEOUT)

    def _note_trouble(self, reason: str) -> None:
        self.readings, self.trouble = (), reason
