"""What must be in place before each start."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from vguard.cluster.ray_cluster import ray_obstacle
from vguard.core.failure import Obstacle
from vguard.core.gpu import Gpu
from vguard.core.launch import Launch
from vguard.host.obstacles import gpu_obstacle, model_obstacle, port_obstacle
from vguard.launch.endpoint import endpoint
from vguard.launch.install import Install
from vguard.releases.defaults import uses_ray
from vguard.settings import Settings


class Readiness:
    """`obstacle` blocks. Each wait can be skipped under the id of the rule that warns of it."""

    def __init__(self, settings: Settings, install: Install, gpu_count: int | None) -> None:
        self._settings, self._install, self._gpu_count = settings, install, gpu_count

    def skips(self, rule: str) -> bool:
        return bool({rule, "all"} & self._settings.skip_check)

    def obstacle(self, launch: Launch, gpus: tuple[Gpu, ...], has_served: bool, port_is_ours: bool) -> Obstacle | None:
        found = [
            obstacle
            for rule, check in self._checks(launch, gpus, has_served, port_is_ours)
            if not self.skips(rule) and (obstacle := check())
        ]
        return max(found, key=lambda obstacle: obstacle.certain, default=None)

    def _checks(
        self, launch: Launch, gpus: tuple[Gpu, ...], has_served: bool, port_is_ours: bool
    ) -> Iterator[tuple[str, Callable[[], Obstacle | None]]]:
        if not port_is_ours:
            yield "port-in-use", lambda: port_obstacle(endpoint(launch))
        if launch.opaque:
            return
        yield "gpu-busy", lambda: gpu_obstacle(launch, gpus)
        if has_served:  # so it is a mount that may come back, and not a typo
            yield "model-missing", lambda: model_obstacle(launch)
        if uses_ray(launch, self._gpu_count):
            yield "ray-cluster", lambda: self._ray(launch)

    def _ray(self, launch: Launch) -> Obstacle | None:
        obstacle = ray_obstacle(launch, self._install, self._gpu_count)
        if obstacle is None or not self._settings.start_timeout:
            return obstacle
        return replace(obstacle, timeout=min(obstacle.timeout, self._settings.start_timeout))
