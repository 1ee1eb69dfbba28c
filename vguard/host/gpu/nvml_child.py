"""The only code that calls NVML. It runs in a process of its own, started through `run_child`.

A call into a sick driver can block for ever or crash, and neither may reach the supervisor.
It reads requests on stdin and reports on stdout; see `nvml_messages`.
"""

import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from vguard.host.gpu.nvml_messages import (
    NEEDS_RESET,
    REPORTS,
    REQUESTS,
    DeviceFigures,
    DeviceIdentity,
    DeviceList,
    DeviceReadings,
    NvmlFailed,
    NvmlReport,
    ReadDevices,
    ReaderLoaded,
    XidEvent,
)

LOST = "the driver has lost it"
NEEDS_REBOOT = "the machine needs a reboot"
FAULTS = {nvml.NVML_ERROR_GPU_IS_LOST: LOST, nvml.NVML_ERROR_RESET_REQUIRED: NEEDS_RESET}

# By number, since older releases of pynvml lack the names.
RECOVERY_ACTION_FIELD = 230
RECOVERY_FAULTS = {1: NEEDS_RESET, 2: NEEDS_REBOOT, 6: NEEDS_RESET, 7: NEEDS_REBOOT}
DRAIN = "asks to be drained and reset"
# IMEX shares memory between the nodes of an NVLink domain. A launch on one node may not need it, so it is no fault.
RECOVERY_CAUTIONS = {3: DRAIN, 4: DRAIN, 5: "asks for its IMEX domain to be recovered; NVLink to other nodes may fail"}
WHOLE_GPU = 0xFFFFFFFF

_output = threading.Lock()


def send(report: NvmlReport) -> None:
    with _output:
        sys.stdout.buffer.write(REPORTS.encode(report))
        sys.stdout.buffer.flush()


class NvmlDevice:
    """A GPU, or a MIG instance of one. Not a dataclass: `vguard check` would wait for that import."""

    def __init__(
        self,
        index: int,
        handle: Any = None,
        parent: "NvmlDevice | None" = None,
        instance: int | None = None,
        fault: str | None = None,
    ) -> None:
        self.index, self.handle, self.parent, self.instance, self.fault = index, handle, parent, instance, fault

    @property
    def board(self) -> Any:
        return (self.parent or self).handle

    def ask(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """The answer, or None if the driver has none. An error that makes the GPU unusable is kept in `fault`."""
        if self.fault is not None:
            return None
        try:
            return call(*arguments)
        except nvml.NVMLError as error:
            self.fault = FAULTS.get(error.value)
            return None


def find_devices() -> list[NvmlDevice]:
    devices = []
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            gpu = NvmlDevice(index, nvml.nvmlDeviceGetHandleByIndex(index))
        except nvml.NVMLError as error:
            # CUDA does not count a GPU that a cgroup hides either.
            if error.value != nvml.NVML_ERROR_NO_PERMISSION:
                devices.append(NvmlDevice(index, fault=FAULTS.get(error.value, f"the driver cannot open it: {error}")))
            continue
        devices.append(gpu)
        mode = gpu.ask(nvml.nvmlDeviceGetMigMode, gpu.handle)
        if mode and mode[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for slot in range(gpu.ask(nvml.nvmlDeviceGetMaxMigDeviceCount, gpu.handle) or 0):
                if handle := gpu.ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu.handle, slot):
                    devices.append(NvmlDevice(index, handle, gpu, gpu.ask(nvml.nvmlDeviceGetGpuInstanceId, handle)))
    return devices


def describe(device: NvmlDevice) -> DeviceIdentity:
    return DeviceIdentity(
        gpu_index=device.index,
        uuid=device.ask(nvml.nvmlDeviceGetUUID, device.handle) or "",
        name=device.ask(nvml.nvmlDeviceGetName, device.handle) or "",
        capability=device.ask(nvml.nvmlDeviceGetCudaComputeCapability, device.board),
        total=memory(device)[0],
        is_mig=device.parent is not None,
    )


def memory(device: NvmlDevice) -> tuple[int | None, int | None, int | None]:
    """Total, used and free. The total is without the driver's own reserve, as CUDA and so vLLM count it."""
    if info := device.ask(nvml.nvmlDeviceGetMemoryInfo, device.handle, nvml.nvmlMemory_v2):
        total = info.total - info.reserved
        return total, max(0, total - info.free), info.free
    if info := device.ask(nvml.nvmlDeviceGetMemoryInfo, device.handle):
        return info.total, info.used, info.free
    return None, None, None


def recovery_action(device: NvmlDevice) -> int | None:
    fields = device.ask(nvml.nvmlDeviceGetFieldValues, device.board, [RECOVERY_ACTION_FIELD])
    return int(fields[0].value.uiVal) if fields and fields[0].nvmlReturn == nvml.NVML_SUCCESS else None


def caution(device: NvmlDevice, action: int | None) -> str | None:
    """Damage that the GPU can go on working with."""
    _, _, pending, failed = device.ask(nvml.nvmlDeviceGetRemappedRows, device.board) or (0, 0, 0, 0)
    if failed:
        return "has bad memory that it could not remap; have it replaced"
    if pending:
        return "has bad memory that is remapped at its next reset"
    if not action or action in RECOVERY_FAULTS:
        return None
    return RECOVERY_CAUTIONS.get(action, f"asks for recovery action {action}; see `nvidia-smi -q`")


def temperature(device: NvmlDevice) -> int | None:
    """The first call is missing from older drivers and releases of pynvml, and the second is to go in CUDA 14."""
    for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
        call = getattr(nvml, name, None)
        if call and (degrees := device.ask(call, device.board, nvml.NVML_TEMPERATURE_GPU)) is not None:
            return int(degrees)
    return None


def read(device: NvmlDevice) -> DeviceFigures:
    if device.handle is not None:
        device.fault = None
    ask, board = device.ask, device.board
    total, used, free = memory(device)
    rates = ask(nvml.nvmlDeviceGetUtilizationRates, device.handle)
    processes = ask(nvml.nvmlDeviceGetComputeRunningProcesses, device.handle) or []
    action = recovery_action(device)
    return DeviceFigures(
        total=total,
        used=used,
        free=free,
        utilization=rates.gpu if rates else None,
        temperature=temperature(device),
        slows_at=ask(nvml.nvmlDeviceGetTemperatureThreshold, board, nvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
        ecc_errors=ask(
            nvml.nvmlDeviceGetTotalEccErrors, board, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        ),
        processes=tuple((process.pid, process.usedGpuMemory) for process in processes),
        caution=caution(device, action),
        fault=device.fault or RECOVERY_FAULTS.get(action or 0),
    )


class XidListener:
    def __init__(self, devices: list[NvmlDevice]) -> None:
        self._devices: list[NvmlDevice] = []
        try:
            self._events = nvml.nvmlEventSetCreate()
        except nvml.NVMLError:
            return
        for device in devices:
            if device.board is not None:
                device.ask(
                    nvml.nvmlDeviceRegisterEvents, device.board, nvml.nvmlEventTypeXidCriticalError, self._events
                )
                self._devices.append(device)
        # Also listen in a thread: the Xid of a failing GPU may come while the main thread is blocked in a reading.
        threading.Thread(target=self._listen, daemon=True).start()

    def drain(self) -> None:
        for _ in range(100 if self._devices else 0):
            if not self._forward(wait_ms=0):
                return

    def _listen(self) -> None:
        while self._devices:
            # The pause keeps a storm of events, or a wait that fails at once, from taking a core.
            time.sleep(0.01 if self._forward(wait_ms=1000) else 0.2)

    def _forward(self, wait_ms: int) -> bool:
        try:
            event = nvml.nvmlEventSetWait_v2(self._events, wait_ms)
        except nvml.NVMLError:
            return False
        for device in self._devices:
            ours = device.instance is None or event.gpuInstanceId in (device.instance, WHOLE_GPU)
            if ours and bytes(event.device) == bytes(device.board):
                send(XidEvent(device.index, event.eventData))
                break
        return True


def follow_input(requests: queue.SimpleQueue[ReadDevices]) -> None:
    """Queues the requests, and ends the process when vguard is gone, even if the main thread is stuck."""
    try:
        for request in REQUESTS.read(sys.stdin.buffer):
            requests.put(request)
    finally:
        os._exit(0)


def main() -> None:
    requests: queue.SimpleQueue[ReadDevices] = queue.SimpleQueue()
    threading.Thread(target=follow_input, args=(requests,), daemon=True).start()
    send(ReaderLoaded())
    try:
        nvml.nvmlInit()
        devices = find_devices()
    except nvml.NVMLError as error:
        absent = error.value in (nvml.NVML_ERROR_LIBRARY_NOT_FOUND, nvml.NVML_ERROR_DRIVER_NOT_LOADED)
        send(NvmlFailed("no NVIDIA driver was found" if absent else f"NVML does not start: {error}", no_driver=absent))
        os._exit(0)
    send(DeviceList(tuple(map(describe, devices))))
    listener = None
    while True:
        chosen = [devices[position] for position in requests.get().positions]
        listener = listener or XidListener(chosen)
        listener.drain()
        send(DeviceReadings(tuple(map(read, chosen))))
