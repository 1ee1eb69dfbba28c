"""Where requests wait, and where it is decided whether vLLM has died."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from vguard.core.health import DEAD
from vguard.core.samples import Health
from vguard.shield.config import COUNTS, Ban, Blame, EngineCrash, ShieldLimits
from vguard.shield.protocol import errors
from vguard.shield.protocol.errors import DeathSign, ShieldError
from vguard.shield.protocol.requests import ClientRequest, RequestKind
from vguard.shield.proxy.control import run_control
from vguard.shield.proxy.experiments import ControlRequest
from vguard.shield.proxy.quarantine import Quarantine, RequestOutcome
from vguard.shield.proxy.upstream import Upstream

_PROBE_INTERVAL = 0.25
_DRAIN_INTERVAL = 0.02
_UNCLEAR_SECONDS = 8.0  # with no clear answer for this long, vLLM is taken to be alive


class Admission:
    def __init__(self, limits: ShieldLimits, bans: Sequence[Ban], on_trial: Callable[[int, float], None]) -> None:
        """`on_trial` is told how many suspects there are, and for how many seconds others may have to wait."""
        self.counts = dict.fromkeys(COUNTS, 0)
        self.quarantine = Quarantine(limits, bans)
        self.open_streams = 0
        self.stopping = False
        self._on_trial = on_trial
        self._has_told_of_trial = False
        self._upstream: Upstream | None = None
        self._former: Upstream | None = None  # it still has requests, although another serves
        self._is_draining = False
        self._waiting: dict[ClientRequest, asyncio.Future[Upstream | ShieldError]] = {}
        self._probe: tuple[Upstream, float, asyncio.Task[Health]] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def upstream(self) -> Upstream | None:
        """The vLLM that serves now."""
        upstream = self._upstream
        is_closed = upstream is None or upstream.gone or upstream.health_failed or self._is_draining or self.stopping
        return None if is_closed else upstream

    # What the supervisor says.

    def up(self, upstream: Upstream, *, keeps_former: bool = False) -> None:
        if keeps_former:
            self._retire(self._former)
            self._former = self._upstream
        else:
            self._retire(self._upstream)
        self._upstream, self._is_draining, self._has_told_of_trial = upstream, False, False
        self.quarantine.opened(time.monotonic(), keeps_former=keeps_former)
        self._let_through()

    def _retire(self, upstream: Upstream | None) -> None:
        if upstream:
            upstream.mark_gone()
            self._spawn(upstream.close())

    def drain(self) -> None:
        self._is_draining = True

    def when_drained(self, then: Callable[[], None], *, former: bool) -> None:
        upstream = self._former if former else self._upstream

        async def wait() -> None:
            while upstream and upstream.is_in_use and not upstream.gone:
                await asyncio.sleep(_DRAIN_INTERVAL)
            then()

        self._spawn(wait())

    def former_down(self, *, crashed: bool) -> None:
        self._retire(self._former)
        self._former = None
        if crashed:
            self.quarantine.former_closed(time.monotonic())
            self._let_through()
        else:
            self.acquit_former()

    def acquit_former(self) -> None:
        self.quarantine.forget_former()
        self._let_through()

    def down(self) -> None:
        if self._upstream:
            self._upstream.mark_gone()
        self.quarantine.closed(time.monotonic())

    def crashed(self, crash: EngineCrash) -> Blame | None:
        if not self.quarantine.has_crash_to_record:  # this proxy has replaced the one that saw it
            return None
        blame = self.quarantine.crashed(crash, time.monotonic())
        for request in list(self._waiting):
            if failure := self._refusal(request):
                self._waiting.pop(request).set_result(failure)
        self._let_through()
        return blame

    def lift_bans(self) -> None:
        self.quarantine.reset()
        self._let_through()

    def stop(self) -> None:
        self.stopping = True
        while self._waiting:
            self._waiting.popitem()[1].set_result(errors.unavailable("the server is stopping"))

    # What requests ask.

    def enter(self, request: ClientRequest) -> "asyncio.Future[Upstream | ShieldError]":
        """The future is done at once if there is no need to wait. `leave` must follow, and it is never cancelled."""
        turn: asyncio.Future[Upstream | ShieldError] = asyncio.get_running_loop().create_future()
        upstream = self.upstream
        if failure := self._refusal(request):
            turn.set_result(failure)
        elif upstream and request.kind is not RequestKind.INFERENCE:
            self.quarantine.note_bypass(request, time.monotonic())
            turn.set_result(upstream)
        else:
            self._waiting[request] = turn
            # While vLLM serves, requests wait only for a trial, and one more that waits changes nothing.
            if len(self._waiting) == 1 or self.quarantine.verdict_due is not None:
                self._let_through()
        return turn

    def leave(self, request: ClientRequest, outcome: RequestOutcome) -> None:
        was_waiting = self._waiting.pop(request, None) is not None
        self.quarantine.ended(request, outcome, time.monotonic())
        if self._waiting and request.may_crash and not (was_waiting and self.quarantine.is_trying_suspect):
            self._let_through()

    async def has_died(self, upstream: Upstream, sign: DeathSign) -> bool:
        """Whether vLLM is dead, after a request saw `sign`. Probes /health for as long as that sign calls for."""
        asked_at = time.monotonic()
        while not self.stopping:
            if upstream.gone or upstream.health_failed:
                return True
            health = await self._health(upstream, asked_at)
            if health in DEAD:
                if not (upstream.gone or upstream.health_failed):
                    upstream.health_failed = True
                    if upstream is self._upstream:
                        self.quarantine.closed(asked_at)
                    self._spawn(self._await_recovery(upstream))
            elif time.monotonic() - asked_at >= (sign.value if health is Health.WELL else _UNCLEAR_SECONDS):
                return upstream.gone and not self.stopping
            else:
                await asyncio.sleep(_PROBE_INTERVAL)
        return False

    def _refusal(self, request: ClientRequest) -> ShieldError | None:
        if request.kind is RequestKind.INFERENCE:
            if ban := self.quarantine.ban_on(request, time.monotonic()):
                self.counts["quarantined"] += 1
                return errors.quarantined(ban)
            if self.quarantine.has_given_up_on(request, time.monotonic()):
                return errors.failed_too_often()
        return errors.unavailable("the server is stopping") if self.stopping else None

    def _let_through(self) -> None:
        upstream = self.upstream
        if upstream is None:
            return
        inference = [request for request in self._waiting if request.kind is RequestKind.INFERENCE]
        chosen = set(self.quarantine.admit(inference, time.monotonic()))
        for control in chosen:
            if isinstance(control, ControlRequest):
                self._spawn(self._run_control(upstream, control))
        for request in [each for each in self._waiting if each in chosen or each.kind is not RequestKind.INFERENCE]:
            self.quarantine.note_bypass(request, time.monotonic())
            self._waiting.pop(request).set_result(upstream)
        self._time_trial()

    async def _run_control(self, upstream: Upstream, control: ControlRequest) -> None:
        outcome = RequestOutcome.LEFT
        try:
            if (sign := await run_control(upstream, control)) is None:
                outcome = RequestOutcome.SERVED
            else:
                outcome = RequestOutcome.CUT if await self.has_died(upstream, sign) else RequestOutcome.REJECTED
        finally:
            self.leave(control, outcome)

    def _time_trial(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if (ends_at := self.quarantine.trial_ends_at) is not None and not self._has_told_of_trial:
            self._has_told_of_trial = True
            self._on_trial(self.quarantine.isolating, round(ends_at - time.monotonic(), 1))
        if (ends_at := self.quarantine.verdict_due or ends_at) is not None:
            self._timer = asyncio.get_running_loop().call_later(ends_at - time.monotonic() + 0.01, self._let_through)

    async def _health(self, upstream: Upstream, since: float) -> Health:
        """Requests that fail together share one probe. Only a probe that began at `since` or later counts."""
        while not upstream.gone:
            if self._probe is None or self._probe[2].done():
                self._probe = (upstream, time.monotonic(), asyncio.create_task(upstream.health()))
            asked, started_at, task = self._probe
            await asyncio.wait([task])
            if asked is upstream and started_at >= since and not upstream.gone:
                return task.result()
        return Health.REFUSED

    async def _await_recovery(self, upstream: Upstream) -> None:
        """One failed probe is not final: the supervisor waits for several."""
        while not upstream.gone:
            await asyncio.sleep(2 * _PROBE_INTERVAL)
            if await self._health(upstream, time.monotonic()) is Health.WELL:
                upstream.health_failed = False
                if upstream is self._upstream:
                    self.quarantine.reopened()
                self._let_through()
                return

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
