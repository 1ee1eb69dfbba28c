"""A reload or restart arrives. `other_start` then prepares its launch and switches to it."""

import signal
from dataclasses import replace

from vguard.core import exits
from vguard.policy.events import ReloadAsked, ReloadEnded, SaveHistory, Say
from vguard.policy.machine.steps import Result, cancel_reload, prepared
from vguard.policy.machine.stopping import shut_down
from vguard.policy.state import MachineState, ObstacleWait, Preparation, RunConfig, RunState
from vguard.recovery import history_updates


def take_reload(config: RunConfig, state: MachineState, event: ReloadAsked, now: float) -> Result:
    reload = event.reload
    if state.outcome is not None or config.observes:
        why = "it runs in observe mode" if config.observes else "it is already stopping"
        return state, [ReloadEnded(reload.asked.number, exits.TRY_LATER, why)]
    state, actions = cancel_reload(state, f"a later {reload.verb} has replaced it")
    if reload.history is None:
        state, expiry = _drop_expired_guesses(state, now)
        actions += expiry
    if event.is_unchanged and (other := prepared(state)):
        state = replace(state, other=replace(other, start=replace(other.start, asked=reload.asked)))
    state = replace(state, reload=reload, preparation=Preparation())
    if state.run_state is RunState.WAITING:
        return replace(state, due=None if state.due is None else now, wait=ObstacleWait()), actions
    if state.run_state is RunState.STARTING:
        state, stop = replace_current(config, state, now)
        return state, actions + stop
    return state, actions


def replace_current(config: RunConfig, state: MachineState, now: float) -> Result:
    """End the current start, so that the reload's can have its GPUs."""
    assert state.reload
    return shut_down(config, state, now, signal.SIGTERM, f"{state.reload.verb}ing on request")


def _drop_expired_guesses(state: MachineState, now: float) -> Result:
    if state.run_state is not RunState.SERVING or now - state.since < history_updates.DAY:
        return state, []
    history = history_updates.without_guesses(state.history, state.asked.base, state.asked.facts)
    undone = history_updates.differences(state.history, history, f"undone: {history_updates.EXPIRED}")
    return replace(state, history=history), [*(Say(f"change {step}") for step in undone), SaveHistory(history)]
