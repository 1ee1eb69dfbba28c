"""The supervisor's decisions: a state, an event and the time go in; a state and actions come out.

Invariants:
- At most one start exists. `Spawn` follows only a clean `Cleared` and a `ReadinessChecked`.
- Once `outcome` is set nothing is started again, and the outcome is 0 only if a stop was asked for.
- In observe mode the launch is the user's own, and only a stop that was asked for sends a signal.
- The shield forwards requests only while SERVING, and refuses them from the moment that `outcome` is set.
- An event that `TRANSITIONS` does not list for the current run state has come too late, and changes nothing.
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
    ForwardRequests,
    HoldRequests,
    PrepareStandby,
    ReadinessChecked,
    RecordIncident,
    ResetAsked,
    RestartAsked,
    Restored,
    SaveHistory,
    Say,
    SendSignal,
    Spawn,
    SpawnFailed,
    StopAsked,
    Tick,
    TurnRequestsAway,
)
from vguard.policy.exit_status import give_up_status
from vguard.policy.state import MachineState, ObstacleWait, RunConfig, RunState, SpentRestart, StopStage
from vguard.recovery import history_updates
from vguard.recovery.plan import Plan, plan

LONGEST_BACK_OFF = 60.0
READINESS_INTERVAL = 1.0
SPAWN_TIMEOUT = 120.0
SPAWN_INTERVAL = 2.0
WAIT_REMINDER = 30.0
WAIT_UPDATE = 3.0  # least time between two lines on one wait: figures such as free memory change at every check
TOP_PROCESS_TIMEOUT = 2.0  # vLLM ignores a stop sent to its top process alone while a stream is open
AFTER_DRAIN = 5.0
AWAITS_RESTORE = "vLLM is up, but serves only after POST /checkpoint/restore (--checkpoint-prepare-on-startup)"
STILL_DEGRADED = "vLLM keeps the dropped settings until its next start"

Result = tuple[MachineState, list[Action]]


def advance(config: RunConfig, state: MachineState, event: Event, now: float) -> Result:
    handler = TRANSITIONS[state.run_state].get(type(event))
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
    return min(TOP_PROCESS_TIMEOUT, limit), limit


def _enter(
    state: MachineState, run_state: RunState, now: float, due: float | None = None, **fields: Any
) -> MachineState:
    if run_state not in (RunState.WAITING, RunState.STARTING):
        fields["spawn_failing_since"] = None
    return replace(state, run_state=run_state, since=now, due=due, **fields)


def _end(state: MachineState, now: float, outcome: int, reason: str) -> Result:
    line = f"giving up with status {outcome}: {reason}" if outcome else reason
    state, actions = _settle(state, outcome)
    return _enter(state, RunState.ENDED, now, outcome=outcome, reason=reason), [
        *actions,
        Say(line, routine=not outcome),
    ]


def _settle(state: MachineState, outcome: int) -> Result:
    """Decide that vguard will exit with this status, unless its exit is already decided."""
    return (replace(state, outcome=outcome), [TurnRequestsAway()]) if state.outcome is None else (state, [])


def _give_up(state: MachineState, now: float, reason: str, *, hopeless: bool = False) -> Result:
    return _end(state, now, give_up_status(state.history, hopeless=hopeless), reason)


# Before a start


def _check_readiness_when_due(config: RunConfig, state: MachineState, _: Tick, now: float) -> Result:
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
            return _give_up(state, now, problem, hopeless=obstacle.cause is Cause.ENVIRONMENT)
        return _start(config, state, now, [Say(f"starting all the same: {problem}")])
    reason = f"waiting for {obstacle.text}"
    state = replace(state, due=now + READINESS_INTERVAL, reason=reason, wait=wait)
    if now - wait.said < (WAIT_REMINDER if obstacle.text == wait.text else WAIT_UPDATE):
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
    """A lack of processes, memory or descriptors may pass. So may the absence of a command that has run before."""
    is_first = state.spawn_failing_since is None
    since = now if state.spawn_failing_since is None else state.spawn_failing_since
    state = replace(state, starts=state.starts - 1)
    is_overdue = now - since >= SPAWN_TIMEOUT
    if event.not_found and (is_overdue or state.starts == 0):
        return _end(state, now, exits.NOT_FOUND, event.reason)
    if is_overdue or config.observes:
        return _give_up(state, now, event.reason)
    state = _enter(state, RunState.WAITING, now, now + SPAWN_INTERVAL, spawn_failing_since=since, reason=event.reason)
    return state, [Say(f"{event.reason}; trying again for up to {duration(SPAWN_TIMEOUT)}")] if is_first else []


def _skip_pause(config: RunConfig, state: MachineState, _: RestartAsked, now: float) -> Result:
    return replace(state, due=None if state.due is None else now), []


# While vLLM lives


def _serve(config: RunConfig, state: MachineState, event: BeganServing, now: float) -> Result:
    if state.run_state is RunState.SERVING:
        return replace(state, down=False, reason=""), [Say("vLLM answers again")] if state.down else []
    # The shield forwards in both cases: the request to restore has to get through.
    if config.needs_restore:
        reason, say = AWAITS_RESTORE, Say(AWAITS_RESTORE)
    else:
        reason, say = _announce_serving(config, state, f"after {duration(now - state.since)}")
    actions: list[Action] = [ForwardRequests(), say]
    due = now + config.settings.stable_after
    state = _enter(state, RunState.SERVING, now, due, reason=reason, awaits_restore=config.needs_restore)
    if config.observes:
        return state, actions
    if config.settings.standby:
        actions.append(PrepareStandby())
    history = history_updates.served(state.history, config.base, event.figures, event.epoch)
    actions += [Say(f"change {pin}") for pin in history.pinned if pin not in state.history.pinned]
    return replace(state, history=history), [*actions, SaveHistory(history)]


def _announce_serving(config: RunConfig, state: MachineState, when: str) -> tuple[str, Say]:
    """The reason for the status, and the line for the console."""
    degraded = ", degraded" if state.history.degraded and not config.observes else ""
    where = f"at {config.address}" if config.address else "unprobed"
    say = Say(f"serving {where} {when}{degraded}", routine=not degraded and not state.restarts)
    return STILL_DEGRADED if state.was_reset else "", say


def _serve_restored(config: RunConfig, state: MachineState, _: Restored, now: float) -> Result:
    if not state.awaits_restore:
        return state, []
    reason, say = _announce_serving(config, state, "after its restore")
    return replace(state, awaits_restore=False, reason=reason), [say]


def _refill_when_stable(config: RunConfig, state: MachineState, _: Event, now: float) -> Result:
    if state.run_state is not RunState.SERVING or state.due is None or now < state.due:
        return state, []
    return replace(state, due=None, spent=0, streak=0), []


def _diagnose(config: RunConfig, state: MachineState, event: Died, now: float) -> Result:
    state, _ = _refill_when_stable(config, state, event, now)
    exited = event.exit_status is not None
    actions: list[Action] = [Say(event.reason), Diagnose(event, kill=not config.observes)]
    if config.observes and not exited:
        return replace(state, down=event.hang is None, reason=event.reason), actions
    return _enter(state, RunState.CLEARING, now, diagnosing=True, reason=event.reason), [HoldRequests(), *actions]


# After a failure


def _plan(config: RunConfig, state: MachineState, event: Diagnosed) -> Plan:
    if state.was_reset:  # the history no longer describes the start that failed, so no remedy can build on it
        return Plan("restart", "the next start has your own settings, as `vguard reset` asked", state.history)
    if event.from_standby and event.diagnosis.phase == "startup":
        # No new standby is made until vLLM serves, so this happens once.
        return Plan("wait", "the standby may be to blame, so the next start is cold and unchanged", state.history)
    try:
        return plan(event.diagnosis, config.base, state.history, replace(event.context, host=config.facts))
    except Exception as error:  # a fault of ours must not keep vLLM down
        reason = f"restarting unchanged, as no remedy could be worked out: {error!r}"
        return Plan("restart", reason, state.history)


def _refund_restarts(state: MachineState, event: Diagnosed) -> tuple[MachineState, Plan]:
    """The settings were not to blame: give back what the same request's earlier crashes cost."""
    history, steps = state.history, list[Change]()
    refunded = [refund for refund in state.refundable if refund.incident_id in event.blamed]
    for refund in reversed(refunded):
        history, undone = history_updates.without_failure(history, refund.planned_at)
        steps += undone
    state = replace(
        state,
        spent=max(0, state.spent - len(refunded)),
        streak=max(0, state.streak - len(refunded)),
        refundable=tuple(refund for refund in state.refundable if refund not in refunded),
    )
    return state, Plan(
        "restart", "one request caused it and is quarantined; no restart is spent", history, tuple(steps)
    )


def _tell_remedy(config: RunConfig, state: MachineState, event: Diagnosed, now: float) -> Result:
    """In observe mode: say what would be done about a failure."""
    chosen = _plan(config, state, event)
    action = f"observe: would {'give up' if chosen.action == 'give_up' else 'restart'}: {chosen.reason}"
    actions: list[Action] = [RecordIncident(event.incident_id, event.diagnosis, action, (), config.base)]
    actions += [Say(f"observe: would change {step}") for step in chosen.steps]
    if state.run_state is not RunState.CLEARING:
        return state, actions
    status = give_up_status(chosen.history, hopeless=chosen.hopeless)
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
    action, refusal = chosen.reason, list[Action]()
    # The shield's replays made these crashes, and one more start may show that they cost nothing.
    allowed = budget + event.has_suspect
    if state.outcome is None and (chosen.action == "give_up" or budget == 0 or state.spent + spends > allowed):
        state, refusal = _settle(state, give_up_status(chosen.history, hopeless=chosen.hopeless))
        if chosen.action != "give_up":
            action = f"no restart is left of --max-restarts {budget}; {action}"
    refundable = (
        (*state.refundable[-7:], SpentRestart(event.incident_id, event.context.now)) if spends else state.refundable
    )
    state = replace(
        state,
        history=chosen.history,
        diagnosing=False,
        reason=f"{event.diagnosis.cause}: {action}",
        spent=state.spent + spends,
        refundable=refundable,
    )
    record = RecordIncident(event.incident_id, event.diagnosis, action, chosen.steps, next_launch(config, state))
    return state, [*refusal, record, SaveHistory(state.history)]


def _after_clearing(config: RunConfig, state: MachineState, event: Cleared, now: float) -> Result:
    if event.remains:
        return _give_up(state, now, f"the last start would not go away: {event.remains}")
    if state.outcome is not None:
        return _end(state, now, state.outcome, state.reason if state.outcome else "stopped on request")
    if state.run_state is RunState.STOPPING:
        return _enter(state, RunState.WAITING, now, now), []
    pause = back_off(state.streak)
    line = f"restart {state.starts}" + (f" in {duration(pause)}" if pause else "")
    line += f" ({state.spent} of {config.settings.max_restarts} spent)"
    return _enter(state, RunState.WAITING, now, now + pause, streak=state.streak + 1), [Say(line)]


# Requests from outside


def _reset(config: RunConfig, state: MachineState, _: ResetAsked, now: float) -> Result:
    if config.observes:
        return state, []
    if state.run_state in (RunState.STARTING, RunState.SERVING) and state.history.degraded:
        state = replace(state, was_reset=True, reason=STILL_DEGRADED)
    state = replace(state, history=history_updates.reset(state.history), refundable=())
    return state, [Say("degraded settings are dropped on request, from the next start"), SaveHistory(state.history)]


def _shut_down(config: RunConfig, state: MachineState, now: float, number: int, reason: str) -> Result:
    state = _enter(
        state, RunState.STOPPING, now, now + stop_schedule(config)[0], stop_stage=StopStage.TOP_SIGNALLED, reason=reason
    )
    return state, [Say(reason, routine=True), SendSignal(number, everyone=False), AwaitEnd()]


def _restart(config: RunConfig, state: MachineState, _: RestartAsked, now: float) -> Result:
    if config.observes:
        return state, []
    state, expiry = _drop_expired_guesses(config, state, now)
    state, actions = _shut_down(config, state, now, signal.SIGTERM, "restarting on request")
    return state, [HoldRequests(), *actions, *expiry]


def _drop_expired_guesses(config: RunConfig, state: MachineState, now: float) -> Result:
    if state.run_state is not RunState.SERVING or now - state.since < history_updates.DAY:
        return state, []
    history = history_updates.without_guesses(state.history, config.base, config.facts)
    undone = history_updates.differences(state.history, history, f"undone: {history_updates.EXPIRED}")
    return replace(state, history=history), [*(Say(f"change {step}") for step in undone), SaveHistory(history)]


def _stop(config: RunConfig, state: MachineState, event: StopAsked, now: float) -> Result:
    saves: list[Action] = []
    if state.run_state is RunState.SERVING and not config.observes:
        state = replace(state, history=history_updates.stopped(state.history, now - state.since))
        saves = [SaveHistory(state.history)]
    # vLLM shuts down cleanly on these two alone.
    number = signal.SIGINT if event.signal == signal.SIGINT else signal.SIGTERM
    reason = f"stopping on {signal.Signals(event.signal).name}"
    state, refusal = _settle(state, exits.OK)
    state, actions = _shut_down(config, state, now, number, reason)
    return state, refusal + actions + saves


def _stop_at_once(config: RunConfig, state: MachineState, _: StopAsked, now: float) -> Result:
    return _end(state, now, exits.OK, "stopped on request")


def _stop_when_clear(config: RunConfig, state: MachineState, _: StopAsked, now: float) -> Result:
    if state.outcome is None:
        return _settle(state, exits.OK)
    if state.run_state is RunState.STOPPING and state.stop_stage is not StopStage.KILLED:
        return _kill(state, "a second stop signal")
    return state, []


def _escalate(config: RunConfig, state: MachineState, event: Tick | Died, now: float) -> Result:
    top_is_gone = isinstance(event, Died) and event.exit_status is not None
    overdue = state.due is not None and now >= state.due
    limit = stop_schedule(config)[1]
    if state.stop_stage is StopStage.TOP_SIGNALLED and (overdue or top_is_gone):
        state = replace(state, stop_stage=StopStage.ALL_SIGNALLED, due=state.since + limit)
        return state, [SendSignal(signal.SIGTERM, everyone=True)]
    if state.stop_stage is StopStage.ALL_SIGNALLED and overdue:
        return _kill(state, f"vLLM did not stop within {duration(limit)}")
    return state, []


def _kill(state: MachineState, why: str) -> Result:
    return replace(state, stop_stage=StopStage.KILLED, due=None), [
        Say(f"{why}: killing it"),
        SendSignal(signal.SIGKILL, everyone=True),
    ]


Handler = Callable[[RunConfig, MachineState, Any, float], Result]
_ALWAYS: dict[type, Handler] = {ResetAsked: _reset}
_ALIVE: dict[type, Handler] = {
    **_ALWAYS,
    BeganServing: _serve,
    Died: _diagnose,
    Diagnosed: _choose_remedy,
    StopAsked: _stop,
    RestartAsked: _restart,
}
TRANSITIONS: dict[RunState, dict[type, Handler]] = {
    RunState.WAITING: {
        **_ALWAYS,
        Tick: _check_readiness_when_due,
        ReadinessChecked: _start_if_clear,
        StopAsked: _stop_at_once,
        RestartAsked: _skip_pause,
    },
    RunState.STARTING: {**_ALIVE, SpawnFailed: _cannot_start},
    RunState.SERVING: {**_ALIVE, Tick: _refill_when_stable, Restored: _serve_restored},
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
