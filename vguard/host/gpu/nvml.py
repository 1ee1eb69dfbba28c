"""The supervisor's end of the process that calls NVML (`nvml_child.py`)."""

import contextlib
import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from vguard.core.gpu import Gpu, GpuProcess, Xid
from vguard.core.launch import Launch
from vguard.core.samples import GpuReading
from vguard.host.gpu.selection import GpuDevice, GpusUnknown, visible_devices
from vguard.releases import modules

# For Python to start on a busy machine. The caller's timeout covers only the driver.
_LOAD_SECONDS = 20.0


class NoDriver(GpusUnknown):
    pass


class NvmlBlocked(GpusUnknown):
    """The answer may still come: ask the same question again to go on waiting."""


class Nvml:
    """Every method returns within its timeout, or raises `GpusUnknown`."""

    def __init__(self, env: Mapping[str, str], on_xid: Callable[[Xid], None] = lambda xid: None) -> None:
        self._on_xid = on_xid
        self._buffer = b""
        self._loaded = self._asked = False
        try:
            self._child = subprocess.Popen(
                [sys.executable, str(Path(__file__).with_name("nvml_child.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, **env},
                bufsize=0,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise GpusUnknown(f"the NVML reader does not start: {error}") from None
        assert self._child.stdin and self._child.stdout
        self._input, self._output = self._child.stdin, self._child.stdout

    def devices(self, timeout: float) -> list[GpuDevice]:
        if not self._loaded:
            self._loaded = self._receive("loaded", _LOAD_SECONDS)
        return [
            GpuDevice(**{**found, "capability": found["capability"] and tuple(found["capability"])}, position=position)
            for position, found in enumerate(self._receive("devices", timeout))
        ]

    def read(self, devices: Sequence[GpuDevice], timeout: float) -> tuple[GpuReading, ...]:
        if not self._asked:
            self._asked = True
            with contextlib.suppress(OSError):  # its death shows on the other pipe
                self._input.write(json.dumps([device.position for device in devices]).encode() + b"\n")
        answers = self._receive("readings", timeout)
        self._asked = False
        return tuple(map(_reading, devices, answers))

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

    def _receive(self, kind: str, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while True:
            try:
                message = json.loads(self._line(deadline))
            except ValueError:
                continue  # the library prints warnings of its own
            if not isinstance(message, dict):
                continue
            if "error" in message:
                raise (NoDriver if message["absent"] else GpusUnknown)(message["error"])
            if "xid" in message:
                self._on_xid(Xid(*message["xid"]))
            elif kind in message:
                return message[kind]

    def _line(self, deadline: float) -> bytes:
        poller = select.poll()
        poller.register(self._output, select.POLLIN)
        while b"\n" not in self._buffer:
            left = deadline - time.monotonic()
            if left < -1 or not poller.poll(max(0.0, left) * 1000):
                raise NvmlBlocked("NVML does not answer")
            chunk = self._output.read(65536)
            if not chunk:
                raise GpusUnknown("the NVML reader crashed")
            self._buffer += chunk
        line, _, self._buffer = self._buffer.partition(b"\n")
        return line


def _reading(device: GpuDevice, answer: dict[str, Any]) -> GpuReading:
    processes = tuple(GpuProcess(pid, used) for pid, used in answer.pop("processes"))
    slows_at, caution = answer.pop("slows_at"), answer.pop("caution")
    gpu = Gpu(
        index=device.index,
        uuid=device.uuid,
        name=device.name,
        capability=device.capability,
        processes=processes,
        preloaded=sum(process.used or 0 for process in processes if is_preload_daemon(process.pid)),
        **answer,
    )
    return GpuReading(gpu, slows_at, caution)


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
        parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return _runs_preload(parent)
    except (OSError, ValueError, IndexError):
        return False


def _runs_preload(pid: int) -> bool:
    words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    return modules.PRELOAD_DAEMON in words or any(
        second == "preload" and first.rpartition("/")[2] in ("vllm", modules.COMMAND_LINE)
        for first, second in pairwise(words)
    )
