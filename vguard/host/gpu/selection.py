"""Which of the machine's GPUs a launch sees, and which of those it uses. NVML itself ignores CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from vguard.core.gpu import Gpu
from vguard.core.launch import Launch
from vguard.releases.defaults import local_gpus_needed, uses_ray


class GpusUnknown(Exception):
    """The message says why, and completes "the GPUs cannot be seen: ..."."""


@dataclass(frozen=True)
class GpuDevice:
    """A GPU, or a MIG instance of the GPU with the same index."""

    position: int  # in the NVML reader's list
    index: int
    uuid: str  # empty if the GPU is too broken to say
    name: str = ""
    capability: tuple[int, int] | None = None
    total: int | None = None
    is_mig: bool = False


G = TypeVar("G", Gpu, GpuDevice)


def visible_devices(launch: Launch, devices: Sequence[GpuDevice]) -> list[GpuDevice]:
    boards = [device for device in devices if not device.is_mig]
    listed = launch.text("CUDA_VISIBLE_DEVICES")
    if listed is None:
        chosen, by_number = boards, True
    else:
        chosen, by_number = [], False
        for entry in map(str.strip, listed.split(",")):
            if number := re.match(r"\+?([0-9]{1,9})", entry):
                by_number = True
                device = boards[int(number[1])] if int(number[1]) < len(boards) else None
            else:
                device = _by_uuid(entry, devices)
            if device is None:
                break  # CUDA ends the list at the first entry that names nothing
            if device in chosen:
                raise GpusUnknown(f"CUDA_VISIBLE_DEVICES names GPU {device.index} twice")
            chosen.append(device)
    if by_number and chosen and _order_is_unknown(launch, boards):
        raise GpusUnknown(
            "they are of different kinds, so CUDA and NVML may number them differently; "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID or name them by UUID"
        )
    # A GPU that is split shows CUDA its first instance.
    return [
        device if device.is_mig else next((d for d in devices if d.is_mig and d.index == device.index), device)
        for device in chosen
    ]


def _by_uuid(entry: str, devices: Sequence[GpuDevice]) -> GpuDevice | None:
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    matches = [device for device in devices if device.uuid.lower().startswith(entry.lower())]
    if not matches and (entry.startswith("MIG-") or not all(device.uuid for device in devices)):
        nameless = [device for device in devices if not device.uuid]
        if len(nameless) != 1:
            raise GpusUnknown("NVML does not list a device that CUDA_VISIBLE_DEVICES names")
        return nameless[0]
    return matches[0] if len(matches) == 1 else None


def _order_is_unknown(launch: Launch, boards: Sequence[GpuDevice]) -> bool:
    """CUDA counts the fastest first, by a rule of its own, and equal GPUs in NVML's order."""
    if launch.text("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or local_gpus_needed(launch) >= len(boards):
        return False
    known = [board for board in boards if board.name and board.total]
    return len({board.name for board in known}) > 1 and len({(board.capability, board.total) for board in known}) > 1


def used_gpus(launch: Launch, visible: Sequence[G]) -> tuple[G, ...]:
    """Those that vLLM will use. Empty if that is not known: the arguments are hidden, or Ray has a choice."""
    if launch.opaque:
        return ()
    needed = local_gpus_needed(launch)
    if uses_ray(launch, len(visible)):
        return tuple(visible) if needed >= len(visible) else ()
    named = launch.get("--device-ids")
    if not named:
        return tuple(visible[:needed])
    entries = [str(entry).strip() for entry in (named if isinstance(named, list) else str(named).split(","))]
    return tuple(gpu for entry in entries[:needed] for gpu in _named(entry, visible))


def _named(entry: str, visible: Sequence[G]) -> Sequence[G]:
    if re.fullmatch("[0-9]{1,9}", entry):
        return visible[int(entry) : int(entry) + 1]
    return [gpu for gpu in visible if entry and gpu.uuid.startswith(entry)][:1]
