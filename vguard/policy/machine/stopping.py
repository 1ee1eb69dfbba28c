"""A start is ended on request: drained, signalled, and at last killed."""

import signal
from dataclasses import replace

from vguard.core import exits
from vguard.core.launch import Launch
from vguard.core.text import duration
from vguard.policy.events import (
    Action,
    AwaitDrain,
    AwaitEnd,
    Died,
    Drained,
    HoldNewRequests,
    HoldRequests,
    SaveHistory,
    Say,
    SendSignal,
    StopAsked,
    Tick,
)
from vguard.policy.machine.steps import Result, end, enter, settle
from vguard.policy.state import MachineState, RunConfig, RunState, StopStage
from vguard.recovery import history_updates
from vguard.settings import Settings

TOP_PROCESS_TIMEOUT = 2.0  # vLLM ignores a stop sent to its top process alone while a stream is open
AFTER_DRAIN = 5.0


def stop_schedule(settings: Settings, launch: Launch) -> tuple[float, float]:
    """Seconds from a stop until every process is signalled, and until every process is killed."""
    drain = launch.number("--shutdown-timeout") or 0.0
    limit = settings.stop_timeout
    if drain > 0:
        return drain, limit if limit > drain else drain + AFTER_DRAIN
    return min(TOP_PROCESS_TIMEOUT, limit), limit


def drain_before_stop(settings: Settings) -> float:
    """As much of --drain-timeout as leaves vLLM time to end within --stop-timeout."""
    return min(settings.drain_timeout, max(settings.stop_timeout - AFTER_DRAIN, settings.stop_timeout / 2))


def _schedule(config: RunConfig, state: MachineState) -> tuple[float, float]:
    start = state.running
    return stop_schedule(config.settings, start.launch if start else state.asked.base)


def shut_down(config: RunConfig, state: MachineState, now: float, number: int, reason: str) -> Result:
    settings, say = config.settings, Say(reason, routine=True)
    state = replace(state, stop_signal=number, stop_began=now, reason=reason, needs_remedy=False)
    drain = settings.drain_timeout if state.outcome is None else drain_before_stop(settings)
    if state.run_state is RunState.SERVING and settings.shield and drain and not config.observes:
        return enter(state, RunState.DRAINING, now, now + drain), [say, HoldNewRequests(), AwaitDrain()]
    state, actions = _signal(config, state, now)
    return state, [say, *actions]


def end_drain(config: RunConfig, state: MachineState, event: Tick | Drained, now: float) -> Result:
    if isinstance(event, Drained):
        return _signal(config, state, now)
    if state.due is None or now < state.due:
        return state, []
    say = Say(f"requests are still in flight after {duration(now - state.since)} of draining")
    state, actions = _signal(config, state, now)
    return state, [say, *actions]


def _signal(config: RunConfig, state: MachineState, now: float) -> Result:
    if state.outcome is None:  # only a stop counts the drain as part of its time
        state = replace(state, stop_began=now)
    to_everyone, limit = _schedule(config, state)
    left = max(0.0, state.stop_began + limit - now)
    if left < limit:
        to_everyone = min(to_everyone, left / 2)
    state = enter(state, RunState.STOPPING, now, now + to_everyone, stop_stage=StopStage.TOP_SIGNALLED)
    hold: list[Action] = [HoldRequests()] if state.outcome is None else []
    return state, [*hold, SendSignal(state.stop_signal, everyone=False), AwaitEnd(left)]


def stop(config: RunConfig, state: MachineState, event: StopAsked, now: float) -> Result:
    saves: list[Action] = []
    if state.run_state is RunState.SERVING and not config.observes:
        state = replace(state, history=history_updates.stopped(state.history, now - state.since))
        saves = [SaveHistory(state.history)]
    # vLLM shuts down cleanly on these two alone.
    number = signal.SIGINT if event.signal == signal.SIGINT else signal.SIGTERM
    reason = f"stopping on {signal.Signals(event.signal).name if event.signal else 'request'}"
    state, refusal = settle(state, exits.OK)
    state, actions = shut_down(config, state, now, number, reason)
    return state, refusal + actions + saves


def stop_at_once(config: RunConfig, state: MachineState, _: StopAsked, now: float) -> Result:
    return end(state, now, exits.OK, "stopped on request")


def stop_when_clear(config: RunConfig, state: MachineState, event: StopAsked, now: float) -> Result:
    if state.outcome is None:
        if state.run_state is RunState.DRAINING and state.due is not None:
            state = replace(state, stop_began=now, due=min(state.due, now + drain_before_stop(config.settings)))
        return settle(state, exits.OK)
    if event.signal is None:  # only a signal insists
        return state, []
    if state.run_state is RunState.DRAINING:
        state, signals = _signal(config, state, now)
        state, kills = _kill(state, "a second stop signal")
        return state, signals + kills
    if state.run_state is RunState.STOPPING and state.stop_stage is not StopStage.KILLED:
        return _kill(state, "a second stop signal")
    return state, []


def escalate(config: RunConfig, state: MachineState, event: Tick | Died, now: float) -> Result:
    top_is_gone = isinstance(event, Died) and event.exit_status is not None
    overdue = state.due is not None and now >= state.due
    limit = _schedule(config, state)[1]
    if state.stop_stage is StopStage.TOP_SIGNALLED and (overdue or top_is_gone):
        state = replace(state, stop_stage=StopStage.ALL_SIGNALLED, due=state.stop_began + limit)
        return state, [SendSignal(signal.SIGTERM, everyone=True)]
    if state.stop_stage is StopStage.ALL_SIGNALLED and overdue:
        return _kill(state, f"vLLM did not stop within {duration(limit)}")
    return state, []


def _kill(state: MachineState, why: str) -> Result:
    return replace(state, stop_stage=StopStage.KILLED, due=None), [
        Say(f"{why}: killing it"),
        SendSignal(signal.SIGKILL, everyone=True),
    ]
