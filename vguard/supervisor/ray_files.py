"""The files in /dev/shm of vLLM's workers on an existing Ray cluster.

Those workers are the cluster's children and not vLLM's, so only Ray can say which they are. It kills them when vLLM
ends, and they leave their message queue behind.
"""

import logging
from collections.abc import Collection
from functools import partial

from vguard.aio import in_thread
from vguard.cluster.ray_cluster import PROBE_SECONDS, find_target
from vguard.cluster.ray_query import ask
from vguard.core.launch import Launch
from vguard.engine.engine import Engine
from vguard.engine.process.shm_files import unused_queues
from vguard.host.procfs import read_stat
from vguard.launch.install import Install
from vguard.releases.defaults import uses_ray

log = logging.getLogger(__name__)

MOST_NAMED = 5


class RayFiles:
    def __init__(self) -> None:
        self._reported: set[str] = set()

    async def claim(
        self, engine: Engine, install: Install, gpu_count: int | None, pids: Collection[int], since: float
    ) -> None:
        """Once a start serves: has its workers' files removed with it, and reports those that nobody will remove."""
        if not uses_ray(engine.launch, gpu_count):
            return
        workers = await in_thread(partial(self._workers, engine.launch, install, list(pids), since))
        if workers is None:
            return
        engine.tree.shm.workers = workers
        await engine.note_files(thorough=True)
        log.debug(f"Ray runs {len(workers)} of vLLM's workers on this machine")
        if unused := sorted(await in_thread(unused_queues) - self._reported):
            self._reported.update(unused)
            more = f" and {len(unused) - MOST_NAMED} more" if len(unused) > MOST_NAMED else ""
            log.warning(
                f"warning: no process that vguard can see uses {' '.join(unused[:MOST_NAMED])}{more}. Ray workers "
                "of an earlier start may have left that; unless another container shares /dev/shm, remove it"
            )

    def _workers(self, launch: Launch, install: Install, pids: list[int], since: float) -> set[int] | None:
        """None for a private cluster, whose processes are vLLM's own."""
        target = find_target(launch)
        if target is None:
            return None
        if "://" in target.address:  # Ray Client gives no access to the table of actors
            return set()
        workers = ask(launch, install, target.address, PROBE_SECONDS, pids=pids, since=since, living=True).workers
        # If Ray runs in another PID namespace, its numbers mean other processes here.
        return {pid for pid in workers if (stat := read_stat(pid)) and stat.name.startswith("ray::")}
