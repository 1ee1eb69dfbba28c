"""A start has died or hangs: who serves next, and with which remedy."""

from dataclasses import replace

from vguard.core.failure import Cause, LoggedFigures
from vguard.core.launch import Change
from vguard.policy.events import (
    Action,
    Diagnose,
    Diagnosed,
    Died,
    Doubted,
    HoldRequests,
    RecordIncident,
    SaveHistory,
    Say,
)
from vguard.policy.exit_status import give_up_status
from vguard.policy.machine.serving import note_serving, refill_when_stable, serving_reason, switch
from vguard.policy.machine.steps import Result, end, enter, fail_reload, is_on_trial, prepared, ready_spare, settle
from vguard.policy.state import MachineState, Role, RunConfig, RunState, SpentRestart, Start
from vguard.recovery import history_updates
from vguard.recovery.plan import Plan, plan

_OUT_OF_MEMORY = (Cause.GPU_OOM, Cause.HOST_OOM)


def _may_switch(config: RunConfig, state: MachineState) -> bool:
    has_restarts = state.spent < config.settings.max_restarts
    return state.run_state is RunState.SERVING and has_restarts and ready_spare(config, state) is not None


def diagnose(config: RunConfig, state: MachineState, event: Died, now: float) -> Result:
    state, _ = refill_when_stable(config, state, event, now)
    if _may_switch(config, state):
        state, switched = switch(config, state, Role.ENDING, now)
        return state, [Say(event.reason), HoldRequests(), *switched, Diagnose(event, kill=True, of_other=True)]
    actions: list[Action] = [Say(event.reason), Diagnose(event, kill=not config.observes)]
    if config.observes and event.exit_status is None:
        return replace(state, down=event.hang is None, reason=event.reason), actions
    state = enter(state, RunState.CLEARING, now, diagnosing=True, reason=event.reason, needs_remedy=False)
    return state, [HoldRequests(), *actions]


def switch_on_doubt(config: RunConfig, state: MachineState, event: Doubted, now: float) -> Result:
    state, _ = refill_when_stable(config, state, event, now)
    if event.reason is None or not _may_switch(config, state):
        return state, []
    state, switched = switch(config, state, Role.DOUBTED, now)
    return state, [Say(f"vLLM may be stuck, so new requests go to the spare: {event.reason}"), *switched]


def choose_remedy(config: RunConfig, state: MachineState, event: Diagnosed, now: float) -> Result:
    """For the current start."""
    if config.observes:
        return _tell_remedy(state, event, now)
    if not state.diagnosing or state.running is None:
        return state, []
    failed, state = state.running, replace(state, diagnosing=False)
    if failed.asked.number != state.asked.number:
        return reject_launch(replace(state, reason=f"{event.diagnosis.cause}: the reload failed"), failed, event)
    state, chosen, spends = _plan(state, failed, event, is_prepared=state.from_prepared)
    other, budget = prepared(state), config.settings.max_restarts
    if chosen.action == "give_up" and other and config.next_kind == "spare":
        chosen, spends = replace(chosen, action="restart", reason=f"the spare takes over; {chosen.reason}"), True
    action, refusal = chosen.reason, list[Action]()
    # The shield's replays made these crashes, and one more start may show that they cost nothing.
    is_over = chosen.action == "give_up" or budget == 0 or state.spent + spends > budget + event.has_suspect
    if is_over and state.outcome is None and state.reload is None:
        state, refusal = settle(state, give_up_status(chosen.history, hopeless=chosen.hopeless))
        if chosen.action != "give_up":
            action = f"no restart is left of --max-restarts {budget}; {action}"
    elif other and not state.reload and other.start.degraded != chosen.history.degraded:
        if why := _why_remedy_cannot_wait(state, event):
            action = f"{action}; it starts cold, since the {config.next_kind} lacks that and {why}"
        else:
            action = f"the {config.next_kind} takes over as it is; after it, {action}"
            state = replace(state, other=replace(other, is_taken_as_it_is=True))
    state, actions = _record(state, event, replace(chosen, reason=action), spends)
    return replace(state, reason=f"{event.diagnosis.cause}: {action}"), refusal + actions


def choose_remedy_after_switch(state: MachineState, failed: Start, event: Diagnosed) -> Result:
    """For a start whose traffic the spare has taken. That serves on, whatever the cause."""
    if failed.asked.number != state.asked.number:
        action = "a reload had replaced it"
        record = RecordIncident(
            event.incident_id, event.diagnosis, action, (), failed.asked.base, is_covered=True, restarts=False
        )
        return state, [record]
    state, chosen, spends = _plan(state, failed, event, is_prepared=False)
    action, is_serving = f"the spare has taken over as it is; {chosen.reason}", state.run_state is RunState.SERVING
    lacks_remedy = state.running is not None and state.running.degraded != chosen.history.degraded
    if is_serving and lacks_remedy and (why := _why_remedy_cannot_wait(state, event)):
        action += f"; the spare gives way to that start as soon as it is ready, since {why}"
        state = replace(state, needs_remedy=True)
    state = replace(state, starts=state.starts + 1, streak=state.streak + 1)
    state, actions = _record(state, event, replace(chosen, reason=action), spends or chosen.action == "give_up")
    if not is_serving:
        return state, actions
    state, noted = note_serving(state, LoggedFigures(), event.context.now)
    return replace(state, reason=serving_reason(state)), actions + noted


def reject_launch(state: MachineState, failed: Start, event: Diagnosed) -> Result:
    """A reload's launch gets one try, and no remedy."""
    diagnosis, is_covered = event.diagnosis, state.run_state is RunState.SERVING
    action = "the old launch serves on" if is_covered else "the last launch that served comes back"
    if not is_on_trial(state, failed):
        action = "the reload had been given up"
    record = RecordIncident(
        event.incident_id, diagnosis, action, (), failed.asked.base, is_covered, restarts=not is_covered
    )
    why = f"{diagnosis.cause}: {diagnosis.summary}"
    state, actions = fail_reload(state, why) if is_on_trial(state, failed) else (state, [])
    return state, [record, *actions]


def _why_remedy_cannot_wait(state: MachineState, event: Diagnosed) -> str | None:
    if event.diagnosis.cause in _OUT_OF_MEMORY:
        return "memory would run out again"
    return "this is a repeat" if state.streak else None


def _plan(
    state: MachineState, failed: Start, event: Diagnosed, *, is_prepared: bool
) -> tuple[MachineState, Plan, bool]:
    """Also tells whether the plan spends a restart."""
    if event.blamed:
        return *_refund_restarts(state, event), False
    history, diagnosis = state.history, event.diagnosis
    # A remedy builds on the settings that failed, and the history may no longer describe those.
    is_other_cause = history.steps and history.steps[-1].failure.cause is not diagnosis.cause
    if is_prepared and diagnosis.phase == "startup":
        # No other is prepared until vLLM serves, so this happens once.
        chosen = Plan("wait", "its preparation may be to blame, so the next start is cold", history)
    elif failed.degraded == history.degraded or (is_other_cause and diagnosis.phase == "serving"):
        chosen = _recovery_plan(state, event)
    elif history.degraded:
        chosen = Plan("restart", "the next start has the remedy that this one lacked", history)
    else:
        chosen = Plan("restart", "the next start has your own settings, which this one had not", history)
    return state, chosen, chosen.action == "restart"


def _recovery_plan(state: MachineState, event: Diagnosed) -> Plan:
    try:
        return plan(event.diagnosis, state.asked.base, state.history, replace(event.context, host=state.asked.facts))
    except Exception as error:  # a fault of ours must not keep vLLM down
        return Plan("restart", f"restarting unchanged, as no remedy could be worked out: {error!r}", state.history)


def _record(state: MachineState, event: Diagnosed, chosen: Plan, spends: bool) -> Result:
    if spends:
        refundable = (*state.refundable[-7:], SpentRestart(event.incident_id, event.context.now))
        state = replace(state, spent=state.spent + 1, refundable=refundable)
    launch, is_covered = state.asked.base.with_changes(chosen.history.changes), state.run_state is RunState.SERVING
    record = RecordIncident(event.incident_id, event.diagnosis, chosen.reason, chosen.steps, launch, is_covered)
    return replace(state, history=chosen.history), [record, SaveHistory(chosen.history)]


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


def _tell_remedy(state: MachineState, event: Diagnosed, now: float) -> Result:
    """In observe mode: say what would be done about a failure."""
    chosen = _recovery_plan(state, event)
    action = f"observe: would {'give up' if chosen.action == 'give_up' else 'restart'}: {chosen.reason}"
    actions: list[Action] = [RecordIncident(event.incident_id, event.diagnosis, action, (), state.asked.base)]
    actions += [Say(f"observe: would change {step}") for step in chosen.steps]
    if state.run_state is not RunState.CLEARING:
        return state, actions
    status = give_up_status(chosen.history, hopeless=chosen.hopeless)
    outcome = status if state.outcome is None else state.outcome
    state, last = end(state, now, outcome, f"vLLM ended ({event.diagnosis.cause}), and observe mode restarts nothing")
    return state, actions + last
