"""The one loop: it feeds events to the state machine and carries out what comes back."""

import asyncio
import contextlib
import errno
import gc
import logging
import os
import signal
import time
from collections import deque
from functools import partial

from vguard.aio import BackgroundJobs, in_thread, to_next_beat
from vguard.checkpoint.location import model_name
from vguard.core import exits
from vguard.core.facts import Facts
from vguard.core.history import History
from vguard.core.launch import Launch
from vguard.core.status import Status
from vguard.engine.engine import Engine
from vguard.engine.hooks import RESUME, HookLink, hooks_for
from vguard.engine.output.outlet import Outlets
from vguard.engine.process.reaper import reap_orphans
from vguard.engine.process.signals import stop_signals
from vguard.engine.standby.standby import Standby
from vguard.host.gpu.monitor import GpuMonitor
from vguard.launch.endpoint import endpoint
from vguard.launch.install import Install
from vguard.policy import events
from vguard.policy.machine import advance, stop_schedule
from vguard.policy.state import MachineState, RunConfig, RunState
from vguard.shield.handle import ShieldHandle
from vguard.store.control import ControlDeclined, Order, serve_control
from vguard.supervisor.attempt import Attempt, remove_stale_socket
from vguard.supervisor.clock import WatchClock
from vguard.supervisor.host_record import HostRecorder, fresh_gpus
from vguard.supervisor.journal import Journal
from vguard.supervisor.postmortem import Postmortem
from vguard.supervisor.ray_files import RayFiles
from vguard.supervisor.readiness import Readiness
from vguard.supervisor.shared_gpus import warn_of_shared_gpus
from vguard.watchers.base import Observations

log = logging.getLogger(__name__)

TICK = 1.0
SAME_STOP_WITHIN = 0.05


class Supervisor:
    def __init__(
        self,
        config: RunConfig,
        history: History,
        facts: Facts,
        install: Install,
        journal: Journal,
        outlets: Outlets,
    ) -> None:
        self._config, self._journal, self._outlets = config, journal, outlets
        self._readiness = Readiness(config.settings, install, facts.gpu_count)
        self._ray_files = RayFiles(install, facts.gpu_count)
        self._state = MachineState(history)
        self._events: deque[events.Event] = deque([events.Tick()])
        self._woken = asyncio.Event()
        self._jobs = BackgroundJobs()
        self._gpus = GpuMonitor(config.base)
        self._no_nvidia = facts.gpus_unknown if facts.platform != "cuda" else None  # the node's GPUs are not vLLM's
        self._clock = WatchClock(lambda: outlets.is_blocked)
        self._shield = ShieldHandle(config.settings)
        self._postmortem = Postmortem(config, facts, install, self._shield, journal)
        self._standby = Standby(install, outlets)
        self._attempt: Attempt | None = None
        self._gpus_before_start = facts.used_gpus  # the GPUs before the next start
        # Preflight has only just read them, while the monitor is still starting.
        self._gpus_just_read = bool(facts.used_gpus)
        self._last_recorder: HostRecorder | None = None  # of the last start, if it served
        self._progressed_at = time.time()
        self._first_stop: tuple[int, float] | None = None  # the signal, and when it came

    def post(self, event: events.Event) -> None:
        self._events.append(event)
        self._woken.set()

    def _on_stop_signal(self, number: int) -> None:
        """One stop can arrive twice: `timeout` signals its child and then the group, and systemd may add SIGHUP."""
        if self._first_stop is None:
            self._first_stop = (number, time.monotonic())
        else:
            first, at = self._first_stop
            if time.monotonic() - at < SAME_STOP_WITHIN and (number == first or signal.SIGHUP in (number, first)):
                return
        self.post(events.StopAsked(number))

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        for number in stop_signals():
            loop.add_signal_handler(number, self._on_stop_signal, number)
        if self._no_nvidia:
            self._gpus.trouble = self._no_nvidia
        else:
            self._gpus.start()
        self._jobs.start("reaping orphans", reap_orphans, again=True)
        self._jobs.start("the state folder", self._journal.write_store)
        control = partial(serve_control, self._journal.store, self._take_order)
        self._jobs.start("the control socket", control, again=True)
        self._jobs.start("looking for shared GPUs", partial(warn_of_shared_gpus, self._journal.store), again=True)
        await self._journal.start_reporters()
        while self._state.run_state is not RunState.ENDED:
            if not self._events:
                due, pause = self._state.due, to_next_beat(TICK)
                timer = loop.call_later(pause if due is None else min(pause, due - time.monotonic()), self._woken.set)
                self._woken.clear()
                await self._woken.wait()
                timer.cancel()
                self._events.append(events.Tick())
            await self._handle(self._events.popleft())
        if self._attempt:  # observe mode leaves what is left of a failed start as vLLM would
            self._attempt.stop_watching()
            await self._attempt.engine.close(spare=self._config.observes)
        self._gpus.stop()
        await self._standby.close()
        await self._shield.close()
        await self._journal.close()
        return self._state.outcome or exits.OK

    async def _handle(self, event: events.Event) -> None:
        self._clock()
        before = self._state
        actions: list[events.Action] = []
        with self._surviving(type(event).__name__):
            self._state, actions = advance(self._config, before, event, time.monotonic())
        if actions or not isinstance(event, events.Tick):
            names = ", ".join(type(action).__name__ for action in actions) or "nothing"
            log.debug(
                f"{type(event).__name__} while {before.run_state.value}: {names}; now {self._state.run_state.value}"
            )
        for action in actions:
            with self._surviving(type(action).__name__):
                await self._perform(action)
        with self._surviving("status"):
            self._journal.show(self._state, self._current_status())

    def _surviving(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._journal.surviving(f"vguard's handling of {what}")

    async def _perform(self, action: events.Action) -> None:
        attempt = self._attempt
        match action:
            case events.Say(text, routine):
                log.log(logging.INFO if routine else logging.WARNING, text)
            case events.ForwardRequests() if attempt:
                self._shield.forward_requests(attempt.engine.hooks.why_not(RESUME), attempt.engine.hooks.resume_key)
            case events.HoldRequests():
                self._shield.hold_requests()
            case events.TurnRequestsAway():
                self._shield.refuse_requests()
            case events.PrepareStandby() if attempt:
                self._jobs.start("the standby", partial(self._standby.prepare, attempt.engine.launch))
            case events.SaveHistory(history):
                self._journal.save(history)
            case events.RecordIncident():
                self._postmortem.record(action)
            case events.CheckReadiness(launch):
                self._jobs.start("the check before a start", partial(self._check_readiness, launch))
            case events.Spawn(launch):
                await self._spawn(launch)
            case events.Diagnose(death, kill) if attempt:
                if kill:
                    attempt.stop_watching()
                self._jobs.start("the diagnosis", partial(self._diagnose, attempt, death, kill))
            case events.SendSignal(number, everyone) if attempt:
                attempt.stop_watching()
                if number != signal.SIGKILL:  # the signal may end the only users of a file that was made a moment ago
                    await attempt.engine.note_files(thorough=True)
                attempt.engine.tree.send(number, everyone=everyone)
            case events.AwaitEnd() if attempt:
                self._jobs.start(
                    "waiting for vLLM to end", partial(self._clear, attempt, stop_schedule(self._config)[1])
                )

    async def _check_readiness(self, launch: Launch) -> None:
        obstacle = None
        try:
            uds = endpoint(launch).uds
            if not self._config.observes and remove_stale_socket(uds):
                log.info(f"removed the stale socket {uds}")
            if not self._gpus_just_read:
                self._gpus_before_start = await fresh_gpus(self._gpus)
            gpus, self._gpus_just_read = self._gpus_before_start, False
            if self._last_recorder and not self._readiness.skips("gpu-busy"):
                obstacle = self._last_recorder.unreleased(gpus)
            check = partial(
                self._readiness.obstacle, launch, gpus, self._state.history.has_served, self._shield.owns_port
            )
            obstacle = obstacle or await in_thread(check)
        finally:  # if the check itself fails, nothing is known against the start
            self._progressed_at = time.time()
            self.post(events.ReadinessChecked(obstacle))

    async def _spawn(self, launch: Launch) -> None:
        def post(event: events.Event) -> None:
            if self._attempt is attempt:
                self.post(event)

        try:
            launch = await self._shield.place(launch)
            spare = await self._standby.take(launch)
            if spare:
                engine = Engine(launch, spare.tree, spare.pump)
            else:
                names = hooks_for(self._config.settings, launch, shielded=self._shield.owns_port)
                engine = await Engine.start(launch, self._outlets, HookLink(names))
        except Exception as error:
            missing = isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.EACCES, errno.ENOEXEC)
            reason = f"cannot run {launch.program[0]}: {getattr(error, 'strerror', None) or error}"
            reason += ". Check the path and its #! line" if missing else ""
            self._events.appendleft(events.SpawnFailed(reason, not_found=missing))
            return
        attempt = self._attempt = Attempt(engine, self._config.settings, self._gpus, self._clock, post)
        attempt.recorder.began_with(self._gpus_before_start)
        attempt.from_standby = spare is not None
        attempt.watch(self._ray_files)

    async def _diagnose(self, attempt: Attempt, death: events.Died, kill: bool) -> None:
        self.post(await self._postmortem.diagnose(attempt, death, kill=kill))
        if kill:
            await self._clear(attempt, 0)

    async def _clear(self, attempt: Attempt, timeout: float) -> None:
        remains = None
        try:
            remains = await attempt.remove(timeout)
        finally:
            self._attempt = None
            self._last_recorder = attempt.recorder if attempt.engine.has_served else None
            self.post(events.Cleared(remains))
            # The start's objects are in the oldest generation by now, where Python would leave them for a long time.
            asyncio.get_running_loop().call_later(TICK, gc.collect)

    def _take_order(self, order: Order) -> str:
        if self._config.observes:
            raise ControlDeclined("it runs in observe mode")
        if order == "reset":
            self.post(events.ResetAsked())
            lifted = "the quarantine is lifted; " if self._shield.lift_quarantine() else ""
            return f"{lifted}degraded settings are dropped from the next start; `vguard restart` makes that now"
        self.post(events.RestartAsked())
        return "it is already stopping" if self._state.outcome is not None else "restarting"

    def _current_status(self) -> Status:
        state, attempt, base = self._state, self._attempt, self._config.base
        seen = attempt.seen if attempt else Observations()
        awaits_restore = state.run_state is RunState.SERVING and state.awaits_restore
        return Status(
            name="",
            state=state.public,
            pid=os.getpid(),
            started_at=0,
            reason=state.reason,
            stage=seen.stage if state.run_state is RunState.STARTING else None,
            stage_since=seen.stage_since if state.run_state is RunState.STARTING else None,
            # Waiting for a restore is the start's work now, so systemd must not time it out.
            progressed_at=time.time() // 10 * 10 if awaits_restore else seen.progressed_at or self._progressed_at,
            degraded=() if self._config.observes else state.history.degraded,
            fixes=(*base.changes, *state.history.pinned),
            shield=self._shield.counts,
            resumes=self._shield.resumes,
            resumes_reason=self._shield.why_no_resume_hook,
            isolating=self._shield.isolating,
            quarantine=self._shield.quarantine,
            gpus=self._gpus.gpus,
            claimed_gpus=self._config.facts.used_gpus,
            model=model_name(base),
            load=seen.load,
            warnings=tuple(seen.warnings.values()),
            hangs_unseen=seen.hangs_unseen,
            vllm_pid=attempt.engine.pid if attempt and state.run_state is not RunState.ENDED else None,
            vllm_version=str(base.version) if base.version else None,
            address=self._config.address,
            exit_status=state.outcome if state.run_state is RunState.ENDED else None,
        )
