"""Scrapes, probes and looks at the host for `HangJudge`, for as long as one engine serves."""

import asyncio
import logging
from collections.abc import Coroutine
from functools import partial
from typing import Any

from vguard.aio import in_thread, to_next_beat
from vguard.engine.probes.metrics import scrape
from vguard.engine.probes.token_probe import TokenProbe
from vguard.engine.process import snapshot
from vguard.policy.events import Died
from vguard.policy.hang.judge import CheckLoop, HangAction, HangJudge, ProbeEngine, ReportHang, ScrapeMetrics, Warn
from vguard.policy.hang.signs import NEVER, gpus_are_idle
from vguard.policy.hang.timeouts import HangTimeouts, is_all_local
from vguard.releases.defaults import step_timeout
from vguard.watchers.base import WatchContext
from vguard.watchers.hang_evidence import gather_evidence

log = logging.getLogger(__name__)

# Tokens that were already on their way can arrive after the error that ends an engine.
_ERROR_SURVIVED_AFTER = 5.0


async def watch_hangs(watch: WatchContext) -> None:
    if watch.settings.hang_timeout == 0:
        watch.seen.hangs_unseen = "--hang-timeout is 0"
    elif reason := watch.engine.endpoint.unprobeable:
        watch.seen.hangs_unseen = reason
        log.warning(f"hangs cannot be seen, so only the processes are watched: {reason}")
    else:
        try:
            await _HangWatcher(watch).run()
        except Exception:
            watch.seen.hangs_unseen, watch.seen.idle_since = "the watcher for them failed", None
            raise


class _HangWatcher:
    """Whatever can wait runs as a job of its own, so a frozen server never holds up the judging."""

    def __init__(self, watch: WatchContext) -> None:
        self._watch, self._engine, self._clock = watch, watch.engine, watch.clock
        launch = watch.engine.launch
        all_local = is_all_local(launch, len(watch.gpus.gpus) or None)
        self._timeouts = HangTimeouts.of(watch.settings.hang_timeout, step_timeout(launch), all_local)
        self._judge = HangJudge(self._timeouts, watch.clock())
        self._probe = TokenProbe(watch.engine.client, launch, watch.engine.endpoint)
        self._tick = max(0.05, min(1.0, self._timeouts.scrape_interval))
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._stopped: str | None = None
        self._compiling = False
        self._said: set[str] = set()
        self._alarms = watch.engine.log.alarms
        self._proof_after = NEVER

    async def run(self) -> None:
        self._start("processes", self._follow_processes())
        try:
            while True:
                self._turn()
                await asyncio.wait(
                    self._jobs.values(), timeout=to_next_beat(self._tick), return_when=asyncio.FIRST_COMPLETED
                )
                for name in [name for name, job in self._jobs.items() if job.done()]:
                    self._jobs.pop(name).result()
        finally:
            for job in self._jobs.values():
                job.cancel()

    def _turn(self) -> None:
        judge, seen, now = self._judge, self._watch.seen, self._clock()
        idle = gpus_are_idle(self._watch.gpus.gpus) and not self._compiling
        judge.saw_host(now, self._stopped, idle, self._engine.log.completed_requests)
        for action in judge.decide(now):
            self._do(action)
        seen.idle_since, seen.hangs_unseen = judge.idle_since, judge.unseen
        if judge.unseen and judge.unseen not in self._said:
            self._said.add(judge.unseen)
            log.warning(f"hangs cannot be seen: {judge.unseen}")
        self._pass_on_proof_of_life(now)

    def _pass_on_proof_of_life(self, now: float) -> None:
        """Errors that the engine went on working after must not be blamed for its next failure."""
        if self._alarms != self._engine.log.alarms:
            self._alarms, self._proof_after = self._engine.log.alarms, now + _ERROR_SURVIVED_AFTER
        if self._judge.worked_after > self._proof_after:
            self._proof_after = self._judge.worked_after
            self._engine.log.mark_alive()
            self._watch.gpus.mark_alive()

    def _do(self, action: HangAction) -> None:
        match action:
            case ScrapeMetrics():
                self._start("scrape", self._scrape())
            case ProbeEngine(rank):
                self._start("ask", self._ask(rank))
            case CheckLoop(timeout):
                self._start("check", self._check_loop(timeout))
            case Warn(text):
                log.warning(f"warning: {text}")
            case ReportHang(reason):
                self._start("report", self._report(reason))

    def _start(self, name: str, job: Coroutine[Any, Any, None]) -> None:
        if name in self._jobs:
            self._jobs[name].cancel()
        self._jobs[name] = asyncio.create_task(job)

    async def _follow_processes(self) -> None:
        before: list[snapshot.ProcessSnapshot] = []
        while True:
            # A full snapshot is costly, and tells nothing of use about an engine that works.
            if self._stopped or self._compiling or self._judge.is_stalled or self._engine.tree.any_stopped():
                looks = await in_thread(partial(snapshot.look_at, self._engine.processes()))
                self._stopped, self._compiling = snapshot.stopped_process(looks), snapshot.is_compiling(before, looks)
                before = looks
            await asyncio.sleep(to_next_beat(self._tick * (1 if self._stopped or self._tick < 1 else 2)))

    async def _scrape(self) -> None:
        samples = await scrape(self._engine.client, self._timeouts.scrape_timeout)
        log.debug(f"/metrics: {'no answer' if samples is None else samples or 'no engine metrics'}")
        self._judge.scraped(self._clock(), samples)

    async def _ask(self, rank: str | None) -> None:
        answer = await self._probe.ask(rank)
        log.debug(f"one-token request: {answer.outcome.value} {answer.detail}".rstrip())
        self._judge.answered(self._clock(), answer)

    async def _check_loop(self, timeout: float) -> None:
        answer = await self._probe.check_loop(timeout)
        log.debug(f"the engine's loop: {answer.detail or answer.outcome.value if answer else 'no way to tell'}")
        self._judge.loop_checked(self._clock(), answer)

    async def _report(self, reason: str) -> None:
        hang = await gather_evidence(self._watch, reason)
        if self._judge.is_hung:  # it may have come back meanwhile
            self._watch.report(Died("vLLM hangs", hang=hang))
