"""A start begins to serve, by coming up or by a switch."""

from dataclasses import replace

from vguard.core import exits
from vguard.core.failure import LoggedFigures
from vguard.core.text import duration
from vguard.policy.events import (
    Action,
    BeganServing,
    Event,
    ForwardRequests,
    ReloadEnded,
    ResetAsked,
    Restored,
    SaveHistory,
    Say,
    Swap,
)
from vguard.policy.machine.steps import Result, enter, is_on_trial, wanted_launch
from vguard.policy.state import MachineState, OtherStart, Preparation, Role, RunConfig, RunState
from vguard.recovery import history_updates

AWAITS_RESTORE = "vLLM is up, but serves only after POST /checkpoint/restore (--checkpoint-prepare-on-startup)"
STILL_DEGRADED = "vLLM keeps the dropped settings until its next start; `vguard reload` makes that now"
REMEDY_PENDING = "the newest remedy applies from the next start"


def serve(config: RunConfig, state: MachineState, event: BeganServing, now: float) -> Result:
    if state.run_state is RunState.SERVING:
        return replace(state, down=False, reason=""), [Say("vLLM answers again")] if state.down else []
    # Such a start comes up asleep. One that cannot be probed would never be seen to wake.
    launch = (state.running.asked if state.running else state.asked).base
    awaits_restore = bool(config.address and launch.switch("--checkpoint-prepare-on-startup"))
    took = f"after {duration(now - state.since)}"
    state = enter(state, RunState.SERVING, now, now + config.settings.stable_after, awaits_restore=awaits_restore)
    # The shield forwards in both cases: the request to restore has to get through.
    say = Say(AWAITS_RESTORE) if awaits_restore else _announcement(config, state, took)
    state, actions = (state, []) if config.observes else note_serving(state, event.figures, event.epoch)
    return replace(state, reason=serving_reason(state)), [ForwardRequests(), say, *actions]


def switch(config: RunConfig, state: MachineState, former_role: Role, now: float) -> Result:
    """The ready spare takes the traffic of the start that serves."""
    assert state.other and state.running
    start = state.other.start
    former = OtherStart(state.running, former_role, now, BeganServing(LoggedFigures(), 0), has_served=True)
    state = enter(state, RunState.SERVING, now, now + config.settings.stable_after, other=former, needs_remedy=False)
    state = replace(state, running=start, on_spare_gpus=start.on_spare_gpus, from_prepared=True)
    where = f"GPU {start.launch.text('CUDA_VISIBLE_DEVICES')}" if start.on_spare_gpus else "the launch's own GPUs"
    say = _announcement(config, state, f"from the spare, on {where}")
    return replace(state, reason=serving_reason(state)), [Swap(), ForwardRequests(keeps_former=True), say]


def note_serving(state: MachineState, figures: LoggedFigures, epoch: float) -> Result:
    """Records that the current start has come to serve. If it was a reload's, that is done."""
    assert state.running
    answers: list[Action] = []
    if state.reload and is_on_trial(state, state.running):
        asked, history = wanted_launch(state)
        text = "restarted" if state.reload.is_restart else "reloaded"
        answers.append(ReloadEnded(asked.number, exits.OK, text))
        state = replace(state, asked=asked, history=history, reload=None, preparation=Preparation(), refundable=())
    elif failed := state.failed_reload:
        answers.append(replace(failed, text=f"{failed.text}; the last launch that served is back"))
    assert state.running
    history = history_updates.served(state.history, state.asked.base, figures, epoch)
    if state.running.degraded != history.degraded:  # it proves nothing of remedies that it lacks
        history = replace(history, steps=state.history.steps, failed_starts=state.history.failed_starts)
    pins = [Say(f"change {pin}") for pin in history.pinned if pin not in state.history.pinned]
    return replace(state, history=history, failed_reload=None), [*pins, SaveHistory(history), *answers]


def serving_reason(state: MachineState) -> str:
    if state.awaits_restore:
        return AWAITS_RESTORE
    if state.running is None or state.running.degraded == state.history.degraded:
        return ""
    return REMEDY_PENDING if state.history.degraded else STILL_DEGRADED


def _announcement(config: RunConfig, state: MachineState, when: str) -> Say:
    degraded = ", degraded" if state.degraded else ""
    where = f"at {config.address}" if config.address else "unprobed"
    return Say(f"serving {where} {when}{degraded}", routine=not degraded and not state.restarts)


def serve_restored(config: RunConfig, state: MachineState, _: Restored, now: float) -> Result:
    if not state.awaits_restore:
        return state, []
    state = replace(state, awaits_restore=False)
    return replace(state, reason=serving_reason(state)), [_announcement(config, state, "after its restore")]


def refill_when_stable(config: RunConfig, state: MachineState, _: Event, now: float) -> Result:
    if state.run_state is not RunState.SERVING or state.due is None or now < state.due:
        return state, []
    return replace(state, due=None, spent=0, streak=0), []


def reset(config: RunConfig, state: MachineState, _: ResetAsked, now: float) -> Result:
    if config.observes:
        return state, []
    state = replace(state, history=history_updates.reset(state.history), refundable=(), needs_remedy=False)
    if state.run_state in (RunState.STARTING, RunState.SERVING) and state.degraded:
        state = replace(state, reason=STILL_DEGRADED)
    elif state.run_state is RunState.SERVING:
        state = replace(state, reason=serving_reason(state))
    return state, [Say("degraded settings are dropped on request, from the next start"), SaveHistory(state.history)]
