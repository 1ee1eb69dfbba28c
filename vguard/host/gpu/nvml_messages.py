"""What vguard and the NVML reader say to each other.

The reader sends `ReaderLoaded`, then `DeviceList` or `NvmlFailed`. It answers each `ReadDevices` with `DeviceReadings`,
and may send an `XidEvent` at any time. They are not dataclasses, because `vguard check` would wait for that import.
"""

from typing import NamedTuple

from vguard.messages import MessageCodec

NEEDS_RESET = "it needs a reset"


class ReadDevices(NamedTuple):
    positions: tuple[int, ...]  # in the `DeviceList`


class ReaderLoaded(NamedTuple):
    """Python has started and done its imports. Any further wait is for the driver."""


class NvmlFailed(NamedTuple):
    reason: str
    no_driver: bool


class DeviceIdentity(NamedTuple):
    gpu_index: int
    uuid: str
    name: str
    capability: tuple[int, int] | None
    total: int | None
    is_mig: bool


class DeviceList(NamedTuple):
    devices: tuple[DeviceIdentity, ...]


class DeviceFigures(NamedTuple):
    """The fields mean what they do in `Gpu` and `GpuReading`."""

    total: int | None
    used: int | None
    free: int | None
    utilization: int | None
    temperature: int | None
    slows_at: int | None
    ecc_errors: int | None
    processes: tuple[tuple[int, int | None], ...]  # pid and bytes used
    caution: str | None
    fault: str | None


class DeviceReadings(NamedTuple):
    figures: tuple[DeviceFigures, ...]


class XidEvent(NamedTuple):
    gpu_index: int
    code: int


NvmlReport = ReaderLoaded | NvmlFailed | DeviceList | DeviceReadings | XidEvent
REQUESTS: MessageCodec[ReadDevices] = MessageCodec(ReadDevices)
REPORTS: MessageCodec[NvmlReport] = MessageCodec(
    ReaderLoaded, NvmlFailed, DeviceList, DeviceReadings, XidEvent, nested=(DeviceIdentity, DeviceFigures)
)
