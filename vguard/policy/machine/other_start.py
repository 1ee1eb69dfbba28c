"""The start beside the current one: a standby, a spare or a reload's, or a former one on its way out."""

from dataclasses import replace

from vguard.core.failure import Cause
from vguard.core.text import duration
from vguard.policy import events as e
from vguard.policy.machine.failures import choose_remedy_after_switch, reject_launch
from vguard.policy.machine.reloading import replace_current
from vguard.policy.machine.serving import note_serving, serving_reason, switch
from vguard.policy.machine.steps import Result, is_on_trial, prepared, wanted_launch, wanted_start
from vguard.policy.machine.stopping import drain_before_stop, stop_schedule
from vguard.policy.state import MachineState, OtherStart, Preparation, Role, RunConfig, RunState, Start, StopStage

ROOM_INTERVAL = 5.0
BACKLOG_FIRST = 1.5  # after a failure, the requests that have waited get the CPU before the next start does
LONGEST_PAUSE = 600.0  # a start that keeps failing takes CPU from the one that serves
UNSERVED_STOP_TIMEOUT = 2.0
TRIES_FOR_A_RELOAD = 3  # the spare that made room for it may take a moment to free its GPUs
_WAITS = "it waits for "


def tend(config: RunConfig, state: MachineState, now: float) -> Result:
    """After every event: take the next step towards the start that is wanted."""
    other = state.other
    if other and other.role is Role.READY and now - other.since >= config.settings.stable_after:
        state = replace(state, preparation=replace(state.preparation, failures=0))
    state, actions = _end(config, state, now) if other and _must_go(config, state, other, now) else (state, [])
    if state.run_state is not RunState.SERVING or config.observes:
        return state, actions
    state, more = _while_serving(config, state, now)
    return state, actions + more


def _must_go(config: RunConfig, state: MachineState, other: OtherStart, now: float) -> bool:
    is_stopping = state.outcome is not None
    if other.role is Role.DRAINING:
        limit = drain_before_stop(config.settings) if is_stopping else config.settings.drain_timeout
        return now >= other.since + limit or (is_stopping and state.stop_stage is StopStage.KILLED)
    if other.role is Role.DOUBTED:
        return is_stopping or state.reload is not None
    return other.role is not Role.ENDING and prepared(state) is None


def _while_serving(config: RunConfig, state: MachineState, now: float) -> Result:
    reload, other, preparation = state.reload, prepared(state), state.preparation
    is_ready = other is not None and other.role is Role.READY
    if config.next_kind == "spare":
        if is_ready and (reload or state.needs_remedy):
            return _switch_and_drain(config, state, now)
    elif reload and (is_ready or reload.is_restart):
        return replace_current(config, state, now)
    if reload and preparation.is_impossible:
        return replace_current(config, state, now)
    if state.other or preparation.due is None or now < preparation.due or not (reload or config.keeps_next_start):
        return state, []
    if not reload and state.streak and now < state.since + BACKLOG_FIRST:
        return state, []
    return replace(state, preparation=replace(preparation, due=None)), [e.CheckRoom(_wanted(config, state))]


def _wanted(config: RunConfig, state: MachineState) -> Start:
    return wanted_start(config, state, on_spare_gpus=config.next_kind == "spare" and not state.on_spare_gpus)


def _switch_and_drain(config: RunConfig, state: MachineState, now: float) -> Result:
    assert state.other and state.other.came_up
    came_up = state.other.came_up
    state, actions = switch(config, replace(state, starts=state.starts + 1), Role.DRAINING, now)
    state, noted = note_serving(state, came_up.figures, max(came_up.epoch, state.history.served_at or 0))
    return replace(state, reason=serving_reason(state)), [*actions, e.AwaitDrain(of_other=True), *noted]


def prepare_if_clear(config: RunConfig, state: MachineState, event: e.RoomChecked, now: float) -> Result:
    preparation = state.preparation
    if preparation.due is not None or preparation.is_impossible or event.start.asked is not wanted_launch(state)[0]:
        return state, []  # a reload has come in between, and has its own check
    if state.run_state is not RunState.SERVING or state.other or event.start != _wanted(config, state):
        return replace(state, preparation=replace(preparation, due=now)), []
    if event.obstacle is None:
        state = replace(state, other=OtherStart(event.start, since=now), preparation=replace(preparation, due=now))
        return state, [e.Say(f"preparing the {_name(config, state)}", routine=True), e.Prepare(event.start)]
    may_wait = config.next_kind == "spare" and preparation.failures < TRIES_FOR_A_RELOAD
    if event.is_lasting or (state.reload and not may_wait):
        return _do_without(config, state, event.obstacle if event.is_lasting else f"it needs {event.obstacle}")
    is_news = not preparation.why_not.startswith(_WAITS)
    preparation = Preparation(now + ROOM_INTERVAL, preparation.failures + bool(state.reload), _WAITS + event.obstacle)
    say = e.Say(f"the {_name(config, state)} waits for {event.obstacle}")
    return replace(state, preparation=preparation), [say] if is_news else []


def _name(config: RunConfig, state: MachineState) -> str:
    return "new start" if state.reload else config.next_kind


def _do_without(config: RunConfig, state: MachineState, why: str) -> Result:
    if state.reload:
        say = e.Say(f"the new start cannot be prepared beside the old, so it starts cold: {why}", routine=True)
    else:
        say = e.Say(f"no {config.next_kind}, so the next start is cold: {why}")
    return replace(state, preparation=Preparation(None, 0, why, is_impossible=True)), [say]


def _end(config: RunConfig, state: MachineState, now: float) -> Result:
    assert state.other
    other = state.other
    timeout = UNSERVED_STOP_TIMEOUT
    if other.role is Role.DRAINING and state.outcome is None:
        timeout = stop_schedule(config.settings, other.start.launch)[1]
    return replace(state, other=replace(other, role=Role.ENDING, since=now)), [e.EndOther(timeout)]


def _pause(config: RunConfig, state: MachineState, why: str, now: float, quoted: str = "") -> Result:
    """A prepared start has failed. The next one follows after a pause that grows."""
    pause = min(2.0 ** min(state.preparation.failures, 10), LONGEST_PAUSE)
    say = e.Say(f"the {_name(config, state)} is lost, and is prepared again in {duration(pause)}: {why}{quoted}")
    return replace(state, preparation=Preparation(now + pause, state.preparation.failures + 1, why)), [say]


def follow(config: RunConfig, state: MachineState, wrapped: e.OfOther, now: float) -> Result:
    if (other := state.other) is None:
        return state, []
    is_prepared = other.role in (Role.PREPARING, Role.READY)
    match wrapped.event:
        case e.BeganServing() as came_up if is_prepared:
            return replace(state, other=replace(other, came_up=came_up)), []
        case e.Prepared() if other.role is Role.PREPARING:
            say = e.Say(f"{_name(config, state)} ready after {duration(now - other.since)}", routine=True)
            state = replace(state, preparation=replace(state.preparation, why_not=""))
            return replace(state, other=replace(other, role=Role.READY, since=now)), [say]
        case e.Unusable(reason, is_lasting) if is_prepared:
            state, ending = _end(config, state, now)
            gives_up = is_lasting or state.reload
            state, says = _do_without(config, state, reason) if gives_up else _pause(config, state, reason, now)
            return state, says + ending
        case e.Doubted(None) if other.role is Role.DOUBTED:
            other = replace(other, role=Role.READY, since=now, has_served=False)
            return replace(state, other=other), [e.Say("the doubted vLLM works after all, and is now the spare")]
        case e.Doubted(str()) if other.role is Role.READY:
            return replace(state, other=replace(other, role=Role.DOUBTED, since=now)), []
        case e.Drained() if other.role is Role.DRAINING:
            return _end(config, state, now)
        case e.Died() as death if other.role is not Role.ENDING:
            says = [e.Say(f"the former start: {death.reason}")] if other.has_served else []
            state = replace(state, other=replace(other, role=Role.ENDING, since=now))
            return state, [*says, e.Diagnose(death, kill=True, of_other=True)]
        case e.Diagnosed() as diagnosed:
            return _after_diagnosis(config, state, other, diagnosed, now)
        case e.Cleared(remains):
            warnings: list[e.Action] = [e.Say(f"a start would not go away: {remains}")] if remains else []
            return replace(state, other=None), warnings
    return state, []


def _after_diagnosis(
    config: RunConfig, state: MachineState, other: OtherStart, event: e.Diagnosed, now: float
) -> Result:
    if other.has_served:
        return choose_remedy_after_switch(state, other.start, event)
    if is_on_trial(state, other.start) and state.run_state is RunState.SERVING:
        return reject_launch(state, other.start, event)
    if state.outcome is not None or state.reload:
        return state, []
    cause = event.diagnosis.cause
    why = "somebody else stopped it" if cause is Cause.NONE else f"it failed with {cause}"
    return _pause(config, state, why, now, f": {event.diagnosis.summary}")
