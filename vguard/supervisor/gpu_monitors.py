"""One NVML reader for each set of GPUs that is in use: the launch's own, the spare's, and a reload's."""

from collections.abc import Iterable

from vguard.core.facts import Facts
from vguard.core.launch import Launch
from vguard.host.gpu.monitor import GpuMonitor
from vguard.releases.defaults import local_gpus_needed


def _choice_of_gpus(launch: Launch) -> str:
    names = ("CUDA_VISIBLE_DEVICES", "--device-ids", "--distributed-executor-backend")
    return repr((local_gpus_needed(launch), *map(launch.get, names)))


def unwatched(launch: Launch, why: str) -> GpuMonitor:
    monitor = GpuMonitor(launch)
    monitor.trouble = why
    return monitor


class GpuMonitors:
    def __init__(self, facts: Facts) -> None:
        self._no_nvidia = facts.gpus_unknown if facts.platform != "cuda" else None  # the node's GPUs are not vLLM's
        self._monitors: dict[str, GpuMonitor] = {}

    def of(self, launch: Launch) -> GpuMonitor:
        if (key := _choice_of_gpus(launch)) not in self._monitors:
            self._monitors[key] = unwatched(launch, self._no_nvidia) if self._no_nvidia else GpuMonitor(launch)
            if not self._no_nvidia:
                self._monitors[key].start()
        return self._monitors[key]

    def keep_only(self, launches: Iterable[Launch]) -> None:
        for key in self._monitors.keys() - set(map(_choice_of_gpus, launches)):
            self._monitors.pop(key).stop()
