"""One look at a GPU."""

from dataclasses import dataclass

# From NVIDIA's Xid catalogue.
HARDWARE_XIDS = (46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158)  # the GPU needs a reset
NVLINK_XIDS = range(144, 151)  # each is fatal or not, which only the kernel's log says
APPLICATION_XIDS = (13, 31, 43, 94)  # they end one program, and a restart clears them


@dataclass(frozen=True)
class GpuProcess:
    pid: int  # as NVML gives it: in a container it may be the host's, so it is never signalled
    used: int | None


@dataclass(frozen=True)
class Gpu:
    """Sizes are bytes. None means that the driver would not say."""

    index: int
    uuid: str
    name: str
    total: int | None = None
    used: int | None = None
    free: int | None = None
    utilization: int | None = None  # percent
    temperature: int | None = None  # degrees Celsius
    capability: tuple[int, int] | None = None
    ecc_errors: int | None = None  # uncorrected, since the driver loaded
    fault: str | None = None  # why it cannot be used: lost, or waiting for a reset
    processes: tuple[GpuProcess, ...] = ()
    preloaded: int = 0  # held by a `vllm preload` daemon, which has a right to it


@dataclass(frozen=True)
class Xid:
    gpu: int
    code: int

    @property
    def is_hardware(self) -> bool:
        return self.code in HARDWARE_XIDS
