"""The supervisor's end of the process that calls NVML (`nvml_child.py`)."""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from vguard.core.gpu import Gpu, GpuProcess, Xid
from vguard.core.launch import Launch
from vguard.core.samples import GpuReading
from vguard.host.gpu.nvml_messages import (
    REPORTS,
    REQUESTS,
    DeviceFigures,
    DeviceList,
    DeviceReadings,
    NvmlFailed,
    NvmlReport,
    ReadDevices,
    ReaderLoaded,
    XidEvent,
)
from vguard.host.gpu.selection import GpuDevice, GpusUnknown, visible_devices
from vguard.host.procfs import read_stat
from vguard.messages import MessageBuffer
from vguard.releases import modules
from vguard.run_child import child_command

R = TypeVar("R", bound=NvmlReport)

# For Python to start on a busy machine. The caller's timeout covers only the driver.
_LOAD_SECONDS = 20.0


class NoDriver(GpusUnknown):
    pass


class ReaderNotStarted(GpusUnknown):
    """Most often the host's process limit is reached."""


class NvmlBlocked(GpusUnknown):
    """The answer may still come: ask the same question again to go on waiting."""


class Nvml:
    """Every method returns within its timeout, or raises `GpusUnknown`."""

    def __init__(self, env: Mapping[str, str], on_xid: Callable[[Xid], None] = lambda xid: None) -> None:
        self._on_xid = on_xid
        self._buffer = MessageBuffer(REPORTS)
        self._reports: deque[NvmlReport] = deque()
        self._loaded = self._asked = False
        try:
            self._child = subprocess.Popen(
                child_command(sys.executable, "vguard.host.gpu.nvml_child"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **env},
                bufsize=0,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise ReaderNotStarted(f"the NVML reader does not start: {error}") from None
        assert self._child.stdin and self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout

    def devices(self, timeout: float) -> list[GpuDevice]:
        if not self._loaded:
            self._receive(ReaderLoaded, _LOAD_SECONDS)
            self._loaded = True
        return [
            GpuDevice(position, found.gpu_index, found.uuid, found.name, found.capability, found.total, found.is_mig)
            for position, found in enumerate(self._receive(DeviceList, timeout).devices)
        ]

    def read(self, devices: Sequence[GpuDevice], timeout: float) -> tuple[GpuReading, ...]:
        if not self._asked:
            self._asked = True
            with contextlib.suppress(OSError):  # if the reader has died, `_receive` says so
                self._input.write(REQUESTS.encode(ReadDevices(tuple(device.position for device in devices))))
        readings = self._receive(DeviceReadings, timeout)
        self._asked = False
        return tuple(map(_reading, devices, readings.figures))

    def kill(self) -> None:
        """Safe from any thread."""
        self._child.kill()

    def close(self) -> bool:
        """False if the process is stuck in the kernel, and so is still there."""
        self.kill()
        self._input.close()
        self._output.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(0.5)
        return self._child.returncode is not None

    def _receive(self, kind: type[R], timeout: float) -> R:
        deadline = time.monotonic() + timeout
        while True:
            report = self._next_report(deadline)
            if isinstance(report, kind):
                return report
            if isinstance(report, NvmlFailed):
                raise (NoDriver if report.no_driver else GpusUnknown)(report.reason)
            if isinstance(report, XidEvent):
                self._on_xid(Xid(report.gpu_index, report.code))

    def _next_report(self, deadline: float) -> NvmlReport:
        poller = select.poll()
        poller.register(self._output, select.POLLIN)
        while not self._reports:
            left = deadline - time.monotonic()
            # Output that is already there is still read after the deadline, but an endless flow is cut off.
            if left < -1 or not poller.poll(max(0.0, left) * 1000):
                raise NvmlBlocked("NVML does not answer")
            chunk = self._output.read(65536)
            if not chunk:
                raise GpusUnknown("the NVML reader crashed")
            self._reports.extend(self._buffer.feed(chunk))
        return self._reports.popleft()


def _reading(device: GpuDevice, figures: DeviceFigures) -> GpuReading:
    processes = tuple(GpuProcess(pid, used) for pid, used in figures.processes)
    gpu = Gpu(
        index=device.index,
        uuid=device.uuid,
        name=device.name,
        capability=device.capability,
        processes=processes,
        preloaded=sum(process.used or 0 for process in processes if is_preload_daemon(process.pid)),
        total=figures.total,
        used=figures.used,
        free=figures.free,
        utilization=figures.utilization,
        temperature=figures.temperature,
        ecc_errors=figures.ecc_errors,
        fault=figures.fault,
    )
    return GpuReading(gpu, figures.slows_at, figures.caution)


def read_gpus(launch: Launch, timeout: float = 2.0) -> tuple[Gpu, ...]:
    """The GPUs that the launch can see, in CUDA's order. `timeout` bounds each of two waits for the driver."""
    nvml = Nvml(launch.env)
    try:
        visible = visible_devices(launch, nvml.devices(timeout))
        return tuple(reading.gpu for reading in nvml.read(visible, timeout))
    finally:
        nvml.close()


def is_preload_daemon(pid: int) -> bool:
    """`vllm preload` starts one child for each GPU, and the children hold the weights."""
    try:
        if _runs_preload(pid):
            return True
        stat = read_stat(pid)
        return stat is not None and _runs_preload(stat.parent)
    except OSError:
        return False


def _runs_preload(pid: int) -> bool:
    words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    return modules.PRELOAD_DAEMON in words or any(
        second == "preload" and first.rpartition("/")[2] in ("vllm", modules.COMMAND_LINE)
        for first, second in pairwise(words)
    )
