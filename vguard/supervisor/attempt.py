"""One start of vLLM, from the spawn until nothing of it is left: its watchers, its evidence, its removal."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from vguard.aio import BackgroundJobs, to_next_beat
from vguard.core.failure import HostEvidence
from vguard.engine.engine import Engine
from vguard.host.gpu.monitor import GpuMonitor
from vguard.host.obstacles import stale_socket
from vguard.policy.events import Died, Event
from vguard.settings import Settings
from vguard.supervisor.host_record import HostRecorder
from vguard.supervisor.ray_files import RayFiles
from vguard.watchers.base import Observations, WatchContext

CLEAR_TIMEOUT = 120.0
WRAPPER_TIMEOUT = 5.0
NOTE_INTERVAL = 0.25  # a tree that is asked to stop as it starts may still make files in /dev/shm


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by {signal.Signals(-status).name if -status in set(signal.Signals) else f'signal {-status}'}"


class Attempt:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        gpus: GpuMonitor,
        clock: Callable[[], float],
        post: Callable[[Event], None],
    ) -> None:
        self.engine = engine
        self.seen = Observations()
        self.recorder = HostRecorder(gpus)
        self.from_standby = False
        self.began = time.time()
        self.pids: set[int] = set()  # of the processes that it had as it came up
        self._watch = WatchContext(engine, settings, gpus, self.seen, clock, post)
        self._watchers, self._start_watchers = BackgroundJobs(), BackgroundJobs()

    def watch(self, ray_files: RayFiles) -> None:
        # Imported only now that vLLM is starting: with httpx, they would delay each launch by a tenth of a second.
        from vguard.watchers import schedule
        from vguard.watchers.health import watch_health

        def start(jobs: BackgroundJobs, watchers: dict[str, schedule.Watcher]) -> None:
            for name, watcher in watchers.items():
                jobs.start(name, partial(watcher, self._watch), again=True)

        async def on_first_answer() -> None:
            await self._begin_serving()
            start(self._watchers, schedule.WHILE_SERVING)
            self._watchers.start("finding Ray's files", partial(ray_files.claim, self.engine, self.pids, self.began))

        self.engine.tree.exited.add_done_callback(
            lambda done: self._watch.report(Died(f"vLLM {describe_exit(done.result())}", exit_status=done.result()))
        )
        self._watchers.start("watching /health", partial(watch_health, self._watch, on_first_answer), again=True)
        self._watchers.start("watching the host", self._record_host, again=True)
        start(self._watchers, schedule.ALWAYS)
        start(self._start_watchers, schedule.WHILE_STARTING)

    def stop_watching(self) -> None:
        self._watchers.cancel()
        self._start_watchers.cancel()

    async def _record_host(self) -> None:
        while True:
            await asyncio.sleep(to_next_beat(1))
            self.recorder.note()
            if not self.engine.has_served:
                self.pids.update(await self.engine.note_files())
            elif self.engine.tree.shm.has_news():
                await self.engine.note_files()

    async def _begin_serving(self) -> None:
        self.pids.update(await self.engine.note_files(thorough=True))
        self.recorder.note()
        self.engine.has_served = True
        self.engine.log.mark_serving()
        self._start_watchers.cancel()
        self.seen.stage = self.seen.stage_since = None

    async def collect_evidence(self, host: HostEvidence, *, kill: bool) -> HostEvidence:
        """`host` says how the start died. This adds all else that was seen, and lets its last output arrive."""
        engine = self.engine
        if self.seen.idle_since is not None:
            host = replace(host, idle_seconds=self._watch.clock() - self.seen.idle_since)
        self.recorder.note()
        await engine.wait_for_last_output()
        signals = tuple(-status for pid, status in engine.ended if status < 0 and pid != engine.pid)
        if kill:
            await self._kill(top_lives=host.exit_status is None)
        if kill or host.exit_status is not None:
            await engine.drain()
        if engine.log.is_up and not host.hang:  # it may have served, and died, between two probes
            host = replace(host, phase="serving")
        return await self.recorder.complete(replace(host, child_signals=signals))

    async def _kill(self, *, top_lives: bool) -> None:
        await asyncio.gather(self.engine.note_files(thorough=True), self.recorder.before_kill())
        if self.engine.launch.opaque and top_lives:
            # A wrapper may have to pass the signal on to something outside the tree, as `srun` does.
            self.engine.tree.send(signal.SIGTERM, everyone=True)
            await self.engine.wait_until_gone(WRAPPER_TIMEOUT)
        self.engine.tree.send(signal.SIGKILL, everyone=True)

    async def remove(self, timeout: float) -> str | None:
        """Give the tree that long to end, then kill it and tidy up. Returns what would not go."""
        if timeout:
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                await self.engine.note_files(thorough=True)
                if not await self.engine.wait_until_gone(min(NOTE_INTERVAL, deadline - time.monotonic())):
                    break
        remains = await self.engine.wait_until_gone(CLEAR_TIMEOUT, kill=True)
        await self.engine.drain()
        await self.engine.close()
        remove_stale_socket(self.engine.endpoint.uds)
        return remains


def remove_stale_socket(path: str | None) -> bool:
    """vLLM leaves its socket file behind, and cannot start while it is there."""
    if path is None or not stale_socket(path):
        return False
    try:
        os.unlink(path)
    except OSError:
        return False
    return True
