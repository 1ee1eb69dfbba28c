"""One start of vLLM, from the spawn until nothing of it is left: its watchers, its examination, its removal."""

import asyncio
import os
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from vguard.aio import BackgroundJobs, in_thread, to_next_beat
from vguard.core.failure import Cause, Diagnosis, Hang, Hint, HostEvidence
from vguard.engine.engine import Engine
from vguard.host.gpu.monitor import GpuMonitor
from vguard.host.obstacles import stale_socket
from vguard.policy.events import BeganServing, Died, Event
from vguard.settings import Settings
from vguard.supervisor.host_record import HostRecorder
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
        self._watch = WatchContext(engine, settings, gpus, self.seen, clock, self._stuck, self._dead)
        self._post = post
        self._watchers, self._start_watchers = BackgroundJobs(), BackgroundJobs()
        self._lost_peer: str | None = None

    def watch(self) -> None:
        self.engine.tree.exited.add_done_callback(
            lambda done: self._post(Died(f"vLLM {describe_exit(done.result())}", exit_status=done.result()))
        )
        from vguard.watchers.ranks import watch_rank
        from vguard.watchers.start import watch_start

        self._watchers.start("watching /health", self._watch_health, again=True)
        self._watchers.start("watching the host", self._take_notes, again=True)
        self._watchers.start("watching the other ranks", lambda: watch_rank(self._watch), again=True)
        self._start_watchers.start("watching the start", lambda: watch_start(self._watch), again=True)

    def stop_watching(self) -> None:
        self._watchers.cancel()
        self._start_watchers.cancel()

    def _stuck(self, hang: Hang) -> None:
        self._post(Died("vLLM hangs", hang=hang))

    def _dead(self, reason: str, peer_first: bool) -> None:
        self._lost_peer = reason if peer_first else None
        self._post(Died(reason))

    async def _take_notes(self) -> None:
        while True:
            await asyncio.sleep(to_next_beat(1))
            self.recorder.note()
            if not self.engine.has_served:
                self.pids.update(await self.engine.note_files())
            elif self.engine.tree.shm.has_news():
                await self.engine.note_files()

    async def _watch_health(self) -> None:
        from vguard.watchers.health import until_dead, until_serving

        while True:  # only observe mode lives to see a second round
            await until_serving(self._watch)
            if not self.engine.has_served:
                await self._begin_serving()
            self._post(BeganServing(self.engine.log.figures, time.time()))
            if self.engine.endpoint.unprobeable:
                return
            self._post(Died(await until_dead(self._watch)))

    async def _begin_serving(self) -> None:
        from vguard.watchers.gpu import watch_gpus
        from vguard.watchers.hang import watch_hangs

        self.pids.update(await self.engine.note_files(thorough=True))
        self.recorder.note()
        self.engine.has_served = True
        self.engine.log.mark_serving()
        self._start_watchers.cancel()
        self.seen.stage = self.seen.stage_since = None
        self._watchers.start("watching for hangs", lambda: watch_hangs(self._watch), again=True)
        self._watchers.start("watching the GPUs", lambda: watch_gpus(self._watch), again=True)

    async def examine(self, host: HostEvidence, *, kill: bool) -> tuple[Diagnosis, HostEvidence]:
        """`host` says how it died; the one that comes back has all else that was seen."""
        engine = self.engine
        if self.seen.idle_since is not None:
            host = replace(host, idle_seconds=self._watch.clock() - self.seen.idle_since)
        self.recorder.note()
        await engine.hear_out()
        signals = tuple(-status for pid, status in engine.ended if status < 0 and pid != engine.pid)
        if kill:
            await self._kill(top_lives=host.exit_status is None)
        if ended := kill or host.exit_status is not None:
            await engine.drain()
        if engine.log.is_up and not host.hang:  # it may have served, and died, between two probes
            host = replace(host, phase="serving")
        host = await self.recorder.complete(replace(host, child_signals=signals))
        diagnosis = await in_thread(partial(engine.log.diagnose, host, ended=ended))  # it may have a backlog
        if self._lost_peer and diagnosis.cause in (Cause.SILENT_DEATH, Cause.NONE):
            advice = "The cause is in the log of the rank that went first."
            hints = frozenset({Hint.PEER_LOST})
            diagnosis = replace(
                diagnosis, cause=Cause.SILENT_DEATH, summary=self._lost_peer, advice=advice, hints=hints
            )
        return diagnosis, host

    async def _kill(self, *, top_lives: bool) -> None:
        await self.engine.note_files(thorough=True)
        if self.engine.launch.opaque and top_lives:
            # A wrapper may have to pass the word on to something outside the tree, as `srun` does.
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
