"""The supervisor's decisions: a state, an event and the time go in; a state and actions come out.

Invariants:
- At most one start exists. `Spawn` follows only a clean `Cleared` and a `ReadinessChecked`.
- Once `outcome` is set nothing is started again, and the outcome is 0 only if a stop was asked for.
- In observe mode the launch is the user's own, and only a stop that was asked for sends a signal.
- An event that `TRANSITIONS` does not list for the current step is late news, and changes nothing.
"""

import signal
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from vguard.core import exits
from vguard.core.failure import Cause
from vguard.core.launch import Change, Launch
from vguard.core.text import duration
from vguard.policy.events import (
    Action,
    AwaitEnd,
    BeganServing,
    CheckReadiness,
    Cleared,
    Diagnose,
    Diagnosed,
    Died,
    Event,
    ReadinessChecked,
    RecordIncident,
    ResetAsked,
    RestartAsked,
    SaveHistory,
    Say,
    SendSignal,
    Spawn,
    SpawnFailed,
    StopAsked,
    Tick,
)
from vguard.policy.state import MachineState, ObstacleWait, RunConfig, RunState, SpentRestart
from vguard.recovery import history_updates as histories
from vguard.recovery.plan import Plan, plan

LONGEST_BACK_OFF = 60.0
LOOK_INTERVAL = 1.0
WAIT_REMINDER = 30.0
WAIT_NEWS = 3.0  # figures such as free memory may change at every look
TOP_PROCESS_TURN = 2.0  # vLLM ignores a stop sent to its top process alone while a stream is open
AFTER_DRAIN = 5.0
STILL_DEGRADED = "vLLM keeps the dropped settings until its next start"

Result = tuple[MachineState, list[Action]]


def advance(config: RunConfig, state: MachineState, event: Event, now: float) -> Result:
    handler = TRANSITIONS[state.step].get(type(event))
    return handler(config, state, event, now) if handler else (state, [])


def next_launch(config: RunConfig, state: MachineState) -> Launch:
    return config.base if config.observes else config.base.with_changes(state.history.changes)


def back_off(streak: int) -> float:
    """The pause before the restart that follows this many earlier failures."""
    return 0.0 if streak == 0 else min(2.0 ** min(streak - 1, 10), LONGEST_BACK_OFF)


def stop_schedule(config: RunConfig) -> tuple[float, float]:
    """Seconds from a stop until every process is signalled, and until every process is killed."""
    drain = config.base.number("--shutdown-timeout") or 0.0
    limit = config.settings.stop_timeout
    if drain > 0:
        return drain, limit if limit > drain else drain + AFTER_DRAIN
    return min(TOP_PROCESS_TURN, limit), limit


def _enter(state: MachineState, step: RunState, now: float, due: float | None = None, **fields: Any) -> MachineState:
    return replace(state, step=step, since=now, due=due, **fields)


def _end(state: MachineState, now: float, outcome: int, reason: str) -> Result:
    line = f"giving up with status {outcome}: {reason}" if outcome else reason
    return _enter(state, RunState.ENDED, now, outcome=outcome, reason=reason), [Say(line)]


# Before a start


def _look_when_due(config: RunConfig, state: MachineState, _: Tick, now: float) -> Result:
    if state.due is None or now < state.due:
        return state, []
    return replace(state, due=None), [CheckReadiness(next_launch(config, state))]


def _start_if_clear(config: RunConfig, state: MachineState, event: ReadinessChecked, now: float) -> Result:
    obstacle = event.obstacle
    if obstacle is None:
        return _start(config, state, now, [])
    if config.observes:
        return _start(config, state, now, [Say(f"observe: would wait for {obstacle.text}")])
    wait = replace(state.wait, since={obstacle.cause: now, **state.wait.since})
    waited = now - wait.since[obstacle.cause]
    if waited >= obstacle.timeout:
        problem = f"waited {duration(waited)} for" if waited else "vLLM needs"
        problem = f"{problem} {obstacle.text} ({obstacle.cause}). {obstacle.advice}".strip()
        if obstacle.certain:
            hopeless = obstacle.cause is Cause.ENVIRONMENT and not state.history.has_served
            return _end(state, now, exits.HOPELESS if hopeless else exits.TRY_LATER, problem)
        return _start(config, state, now, [Say(f"starting all the same: {problem}")])
    reason = f"waiting for {obstacle.text}"
    state = replace(state, due=now + LOOK_INTERVAL, reason=reason, wait=wait)
    if now - wait.said < (WAIT_REMINDER if obstacle.text == wait.text else WAIT_NEWS):
        return state, []
    state = replace(state, wait=replace(wait, text=obstacle.text, said=now))
    return state, [Say(f"{reason}; up to {duration(obstacle.timeout - waited)} more")]


def _start(config: RunConfig, state: MachineState, now: float, actions: list[Action]) -> Result:
    state = _enter(
        state,
        RunState.STARTING,
        now,
        starts=state.starts + 1,
        wait=ObstacleWait(),
        was_reset=False,
        reason="starting vLLM",
    )
    return state, [*actions, Spawn(next_launch(config, state))]


def _cannot_start(config: RunConfig, state: MachineState, event: SpawnFailed, now: float) -> Result:
    return _end(state, now, event.status, event.reason)


def _skip_pause(config: RunConfig, state: MachineState, _: RestartAsked, now: float) -> Result:
    return replace(state, due=None if state.due is None else now), []


# While vLLM lives


def _serve(config: RunConfig, state: MachineState, event: BeganServing, now: float) -> Result:
    if state.step is RunState.SERVING:
        return replace(state, down=False, reason=""), [Say("vLLM answers again")] if state.down else []
    degraded = ", degraded" if state.history.degraded and not config.observes else ""
    where = f"at {config.address}" if config.address else "unprobed"
    actions: list[Action] = [Say(f"serving {where} after {duration(now - state.since)}{degraded}")]
    reason = STILL_DEGRADED if state.was_reset else ""
    state = _enter(state, RunState.SERVING, now, now + config.settings.stable_after, reason=reason)
    if config.observes:
        return state, actions
    history = histories.served(state.history, config.base, event.figures, event.epoch)
    actions += [Say(f"change {pin}") for pin in history.pinned if pin not in state.history.pinned]
    return replace(state, history=history), [*actions, SaveHistory(history)]


def _refill_when_stable(config: RunConfig, state: MachineState, _: Event, now: float) -> Result:
    if state.step is not RunState.SERVING or state.due is None or now < state.due:
        return state, []
    return replace(state, due=None, spent=0, streak=0), []


def _examine(config: RunConfig, state: MachineState, event: Died, now: float) -> Result:
    state, _ = _refill_when_stable(config, state, event, now)
    exited = event.exit_status is not None
    actions: list[Action] = [Say(event.reason), Diagnose(event, kill=not config.observes)]
    if config.observes and not exited:
        return replace(state, down=event.hang is None, reason=event.reason), actions
    return _enter(state, RunState.CLEARING, now, diagnosing=True, reason=event.reason), actions


# After a failure


def _plan(config: RunConfig, state: MachineState, event: Diagnosed) -> Plan:
    if state.was_reset:  # a remedy would be aimed from settings that this start did not have
        return Plan("restart", "the next start has your own settings, as `vguard reset` asked", state.history)
    if event.from_standby and event.diagnosis.phase == "startup":
        # No new standby is made until vLLM serves, so this happens once.
        return Plan("wait", "the standby may be to blame, so the next start is cold and unchanged", state.history)
    try:
        return plan(event.diagnosis, config.base, state.history, event.context)
    except Exception as error:  # a fault of ours must not keep vLLM down
        reason = f"restarting unchanged, as no remedy could be worked out: {error!r}"
        return Plan("restart", reason, state.history)


def _refund_restarts(state: MachineState, event: Diagnosed) -> tuple[MachineState, Plan]:
    """The settings were not to blame: give back what the same request's earlier crashes cost."""
    history, steps = state.history, list[Change]()
    refunded = [refund for refund in state.refunds if refund.incident_id in event.blamed]
    for refund in reversed(refunded):
        history, undone = histories.without_failure(history, refund.planned_at)
        steps += undone
    state = replace(
        state,
        spent=max(0, state.spent - len(refunded)),
        streak=max(0, state.streak - len(refunded)),
        refunds=tuple(refund for refund in state.refunds if refund not in refunded),
    )
    return state, Plan(
        "restart", "one request caused it and is quarantined; no restart is spent", history, tuple(steps)
    )


def _tell_remedy(config: RunConfig, state: MachineState, event: Diagnosed, now: float) -> Result:
    """Observe mode's answer to a failure."""
    chosen = _plan(config, state, event)
    action = f"observe: would {'give up' if chosen.action == 'give_up' else 'restart'}: {chosen.reason}"
    actions: list[Action] = [RecordIncident(event.incident_id, event.diagnosis, action, (), config.base)]
    actions += [Say(f"observe: would change {step}") for step in chosen.steps]
    if state.step is not RunState.CLEARING:
        return state, actions
    status = chosen.exit_status if chosen.action == "give_up" else exits.TRY_LATER
    outcome = status if state.outcome is None else state.outcome
    state, last = _end(state, now, outcome, f"vLLM ended ({event.diagnosis.cause}), and observe mode restarts nothing")
    return state, actions + last


def _choose_remedy(config: RunConfig, state: MachineState, event: Diagnosed, now: float) -> Result:
    if config.observes:
        return _tell_remedy(config, state, event, now)
    if not state.diagnosing:
        return state, []
    state, chosen = _refund_restarts(state, event) if event.blamed else (state, _plan(config, state, event))
    budget = config.settings.max_restarts
    spends = chosen.action == "restart" and not event.blamed
    outcome, action = state.outcome, chosen.reason
    if outcome is None and chosen.action == "give_up":
        outcome = exits.TRY_LATER if state.history.has_served else chosen.exit_status
    elif outcome is None and (budget == 0 or state.spent + spends > budget):
        outcome = exits.TRY_LATER
        action = f"no restart is left of --max-restarts {budget}; {action}"
    refunds = (*state.refunds[-7:], SpentRestart(event.incident_id, event.context.now)) if spends else state.refunds
    state = replace(
        state,
        history=chosen.history,
        diagnosing=False,
        outcome=outcome,
        reason=f"{event.diagnosis.cause}: {action}",
        spent=state.spent + spends,
        refunds=refunds,
    )
    record = RecordIncident(event.incident_id, event.diagnosis, action, chosen.steps, next_launch(config, state))
    return state, [record, SaveHistory(state.history)]


def _after_clearing(config: RunConfig, state: MachineState, event: Cleared, now: float) -> Result:
    if event.remains:
        return _end(state, now, exits.TRY_LATER, f"the last start would not go away: {event.remains}")
    if state.outcome is not None:
        return _end(state, now, state.outcome, state.reason if state.outcome else "stopped on request")
    if state.step is RunState.STOPPING:
        return _enter(state, RunState.WAITING, now, now), []
    pause = back_off(state.streak)
    line = f"restart {state.starts}" + (f" in {duration(pause)}" if pause else "")
    line += f" ({state.spent} of {config.settings.max_restarts} spent)"
    return _enter(state, RunState.WAITING, now, now + pause, streak=state.streak + 1), [Say(line)]


# Requests from outside


def _reset(config: RunConfig, state: MachineState, _: ResetAsked, now: float) -> Result:
    if config.observes:
        return state, []
    if state.step in (RunState.STARTING, RunState.SERVING) and state.history.degraded:
        state = replace(state, was_reset=True, reason=STILL_DEGRADED)
    state = replace(state, history=histories.reset(state.history), refunds=())
    return state, [Say("degraded settings are dropped on request, from the next start"), SaveHistory(state.history)]


def _shut_down(config: RunConfig, state: MachineState, now: float, number: int, reason: str) -> Result:
    state = _enter(state, RunState.STOPPING, now, now + stop_schedule(config)[0], escalation=0, reason=reason)
    return state, [Say(reason), SendSignal(number, everyone=False), AwaitEnd()]


def _restart(config: RunConfig, state: MachineState, _: RestartAsked, now: float) -> Result:
    return (state, []) if config.observes else _shut_down(config, state, now, signal.SIGTERM, "restarting on request")


def _stop(config: RunConfig, state: MachineState, event: StopAsked, now: float) -> Result:
    saves: list[Action] = []
    if state.step is RunState.SERVING and not config.observes:
        state = replace(state, history=histories.stopped(state.history, now - state.since))
        saves = [SaveHistory(state.history)]
    # vLLM shuts down cleanly on these two alone.
    number = signal.SIGINT if event.signal == signal.SIGINT else signal.SIGTERM
    reason = f"stopping on {signal.Signals(event.signal).name}"
    state, actions = _shut_down(config, replace(state, outcome=exits.OK), now, number, reason)
    return state, actions + saves


def _stop_at_once(config: RunConfig, state: MachineState, _: StopAsked, now: float) -> Result:
    return _end(state, now, exits.OK, "stopped on request")


def _stop_when_clear(config: RunConfig, state: MachineState, _: StopAsked, now: float) -> Result:
    if state.outcome is None:
        return replace(state, outcome=exits.OK), []
    if state.step is RunState.STOPPING and state.escalation < 2:
        return _kill(state, "a second stop signal")
    return state, []


def _escalate(config: RunConfig, state: MachineState, event: Tick | Died, now: float) -> Result:
    top_is_gone = isinstance(event, Died) and event.exit_status is not None
    overdue = state.due is not None and now >= state.due
    limit = stop_schedule(config)[1]
    if state.escalation == 0 and (overdue or top_is_gone):
        return replace(state, escalation=1, due=state.since + limit), [SendSignal(signal.SIGTERM, everyone=True)]
    if state.escalation == 1 and overdue:
        return _kill(state, f"vLLM did not stop within {duration(limit)}")
    return state, []


def _kill(state: MachineState, why: str) -> Result:
    return replace(state, escalation=2, due=None), [
        Say(f"{why}: killing it"),
        SendSignal(signal.SIGKILL, everyone=True),
    ]


Handler = Callable[[RunConfig, MachineState, Any, float], Result]
_ALWAYS: dict[type, Handler] = {ResetAsked: _reset}
_ALIVE: dict[type, Handler] = {
    **_ALWAYS,
    BeganServing: _serve,
    Died: _examine,
    Diagnosed: _choose_remedy,
    StopAsked: _stop,
    RestartAsked: _restart,
}
TRANSITIONS: dict[RunState, dict[type, Handler]] = {
    RunState.WAITING: {
        **_ALWAYS,
        Tick: _look_when_due,
        ReadinessChecked: _start_if_clear,
        StopAsked: _stop_at_once,
        RestartAsked: _skip_pause,
    },
    RunState.STARTING: {**_ALIVE, SpawnFailed: _cannot_start},
    RunState.SERVING: {**_ALIVE, Tick: _refill_when_stable},
    RunState.CLEARING: {**_ALWAYS, Diagnosed: _choose_remedy, Cleared: _after_clearing, StopAsked: _stop_when_clear},
    RunState.STOPPING: {
        **_ALWAYS,
        Tick: _escalate,
        Died: _escalate,
        Cleared: _after_clearing,
        StopAsked: _stop_when_clear,
    },
    RunState.ENDED: {},
}
