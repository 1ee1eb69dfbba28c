"""The one loop: it feeds events to the state machine and carries out what comes back."""

import asyncio
import contextlib
import logging
import signal
import time
from collections import deque
from functools import partial
from typing import cast

from vguard.aio import BackgroundJobs, to_next_beat
from vguard.core import exits
from vguard.engine.output.outlet import Outlets
from vguard.engine.process.reaper import reap_orphans
from vguard.engine.process.signals import stop_signals
from vguard.launch.secrets import Scrubber
from vguard.policy import events
from vguard.policy.machine import advance
from vguard.policy.machine.steps import is_on_trial
from vguard.policy.state import MachineState, RunConfig, RunState
from vguard.shield.handle import ShieldHandle
from vguard.store.control import serve_control
from vguard.supervisor.attempt import Attempt
from vguard.supervisor.current_status import current_status
from vguard.supervisor.journal import Journal
from vguard.supervisor.orders import Orders, ReadLaunch
from vguard.supervisor.postmortem import Postmortem
from vguard.supervisor.shared_gpus import warn_of_shared_gpus
from vguard.supervisor.sources import Sources
from vguard.supervisor.starts import Starts

log = logging.getLogger(__name__)

TICK = 1.0
SAME_STOP_WITHIN = 0.05


class Supervisor:
    def __init__(
        self,
        config: RunConfig,
        state: MachineState,
        sources: Sources,
        read: ReadLaunch,
        scrub: Scrubber,
        journal: Journal,
        outlets: Outlets,
    ) -> None:
        self._config, self._state, self._journal = config, state, journal
        self._events: deque[tuple[Attempt | None, events.Event]] = deque([(None, events.Tick())])
        self._woken = asyncio.Event()
        self._jobs = BackgroundJobs()
        self._shield = ShieldHandle(config.settings)
        self._postmortem = Postmortem(config.settings, self._shield, journal)
        self._starts = Starts(config, state.asked, sources, self._shield, self._postmortem, outlets, self._post)
        self._orders = Orders(
            config, lambda: self._state, partial(self._post, None), read, self._starts, self._shield, scrub
        )
        self._first_stop: tuple[int, float] | None = None  # the signal, and when it came

    def _post(self, about: Attempt | None, event: events.Event) -> None:
        self._events.append((about, event))
        self._woken.set()

    def _on_stop_signal(self, number: int) -> None:
        """One stop can arrive twice: `timeout` signals its child and then the group, and systemd may add SIGHUP."""
        if self._first_stop is None:
            self._first_stop = (number, time.monotonic())
        else:
            first, at = self._first_stop
            if time.monotonic() - at < SAME_STOP_WITHIN and (number == first or signal.SIGHUP in (number, first)):
                return
        self._post(None, events.StopAsked(number))

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        for number in stop_signals():
            loop.add_signal_handler(number, self._on_stop_signal, number)
        self._jobs.start("reaping orphans", reap_orphans, again=True)
        self._jobs.start("the state folder", self._journal.write_store)
        control = partial(serve_control, self._journal.store, self._orders.take)
        self._jobs.start("the control socket", control, again=True)
        self._jobs.start("looking for shared GPUs", partial(warn_of_shared_gpus, self._journal.store), again=True)
        await self._journal.start_reporters()
        while self._state.run_state is not RunState.ENDED or self._state.other:
            if not self._events:
                due, pause = self._state.due, to_next_beat(TICK)
                timer = loop.call_later(pause if due is None else min(pause, due - time.monotonic()), self._woken.set)
                self._woken.clear()
                await self._woken.wait()
                timer.cancel()
                self._events.append((None, events.Tick()))
            if event := self._for_machine(*self._events.popleft()):
                await self._handle(event)
        await self._starts.close()
        await self._shield.close()
        await self._journal.close()
        return self._state.outcome or exits.OK

    def _for_machine(self, about: Attempt | None, event: events.Event) -> events.Event | None:
        """A start's role is looked up only now, since a swap may have come between."""
        if about is None:
            return event
        is_current, is_other = about is self._starts.current, about is self._starts.other
        if isinstance(event, events.Cleared):
            self._starts.forget(about, self._state)
        return event if is_current else events.OfOther(cast(events.StartEvent, event)) if is_other else None

    async def _handle(self, event: events.Event) -> None:
        self._starts.clock()
        before = self._state
        actions: list[events.Action] = []
        name = f"{type(event.event).__name__} of the other start" if isinstance(event, events.OfOther) else None
        name = name or type(event).__name__
        with self._surviving(name):
            self._state, actions = advance(self._config, before, event, time.monotonic())
        if actions or not isinstance(event, events.Tick):
            names = ", ".join(type(action).__name__ for action in actions) or "nothing"
            log.debug(f"{name} while {before.run_state.value}: {names}; now {self._state.run_state.value}")
        for action in actions:
            with self._surviving(type(action).__name__):
                self._tell(action)
                self._direct_requests(action)
                await self._handle_starts(action)
        with self._surviving("status"):
            state, starts = self._state, self._starts
            status = current_status(
                self._config, state, starts.current, self._shield, starts.gpus(state), starts.progressed_at
            )
            self._journal.show(state, status)

    def _surviving(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._journal.surviving(f"vguard's handling of {what}")

    def _tell(self, action: events.Action) -> None:
        match action:
            case events.Say(text, routine):
                log.log(logging.INFO if routine else logging.WARNING, text)
            case events.SaveHistory(history):
                self._journal.save(history)
            case events.RecordIncident():
                self._postmortem.record(action)
            case events.ReloadEnded():
                self._orders.answer(action)

    def _direct_requests(self, action: events.Action) -> None:
        current, other = self._starts.current, self._starts.other
        match action:
            case events.ForwardRequests(keeps_former) if current:
                current.has_traffic = True
                self._shield.forward_requests(current.route, keeps_former=keeps_former)
            case events.HoldRequests():
                self._shield.hold_requests()
            case events.HoldNewRequests():
                self._shield.hold_new_requests()
            case events.TurnRequestsAway():
                self._shield.refuse_requests()
            case events.AwaitDrain(of_other) if attempt := other if of_other else current:
                self._jobs.start("draining", partial(self._await_drain, attempt, of_other))

    async def _await_drain(self, attempt: Attempt, is_former: bool) -> None:
        await self._shield.until_drained(former=is_former)
        self._post(attempt, events.Drained())

    async def _handle_starts(self, action: events.Action) -> None:
        starts, state = self._starts, self._state
        current, other = starts.current, starts.other
        match action:
            case events.CheckReadiness(start):
                starts.check_readiness(start, state)
            case events.CheckRoom(start):
                starts.check_room(start)
            case events.Spawn(start):
                if failed := await starts.spawn(start):
                    self._events.appendleft((None, failed))
            case events.Prepare(start):
                if unusable := await starts.prepare(start):
                    self._events.extendleft((None, events.OfOther(each)) for each in (events.Cleared(), unusable))
            case events.Swap() if state.running:
                starts.swap(state.running)
            case events.Diagnose(death, kill, of_other) if attempt := other if of_other else current:
                starts.diagnose(attempt, death, kill=kill, shows_output=is_on_trial(state, attempt.start))
            case events.SendSignal(number, everyone) if current:
                await starts.send(current, number, everyone=everyone)
            case events.AwaitEnd(timeout) if current:
                starts.await_end(current, timeout)
            case events.EndOther(timeout) if other:
                starts.end_other(other, timeout)
