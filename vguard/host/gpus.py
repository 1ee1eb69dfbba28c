"""One look at the GPUs of a launch."""

from vguard.host.gpu_choice import GpusUnknown, used_gpus, visible_devices
from vguard.host.nvml import Nvml
from vguard.model.gpu import Gpu
from vguard.model.launch import Launch

__all__ = ["GpusUnknown", "read_gpus", "used_gpus"]


def read_gpus(launch: Launch, timeout: float = 2.0) -> tuple[Gpu, ...]:
    """The GPUs that the launch can see, in CUDA's order. `timeout` bounds each of two waits for the driver."""
    nvml = Nvml(launch.env)
    try:
        visible = visible_devices(launch, nvml.devices(timeout))
        return tuple(reading.gpu for reading in nvml.read(visible, timeout))
    finally:
        nvml.close()
