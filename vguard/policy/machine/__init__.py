"""The supervisor's decisions: a state, an event and the time go in; a state and actions come out.

Invariants:
- There is at most one current start and one other. `Spawn` follows only a clean `Cleared` and a `ReadinessChecked`.
- Two starts never use the same GPUs: the other one is parked, or on the GPUs that the current one does not have.
- A failure of a start that was only prepared spends no restart, and never touches the current start.
- `asked` changes only when a reload's launch serves. Until then, a failure of that launch brings `asked` back.
- Each `ReloadAsked` is answered with one `ReloadEnded`.
- Once `outcome` is set nothing is started again, and the outcome is 0 only if a stop was asked for.
- In observe mode the launch is the user's own, and only a stop that was asked for sends a signal.
- The shield forwards new requests only while SERVING, and refuses them from the moment that `outcome` is set.
- An event that `TRANSITIONS` does not list for the current run state has come too late, and changes nothing.
"""

from collections.abc import Callable
from typing import Any

from vguard.policy import events as e
from vguard.policy.machine import failures, other_start, reloading, serving, starting, stopping
from vguard.policy.machine.steps import Result
from vguard.policy.state import MachineState, RunConfig, RunState

Handler = Callable[[RunConfig, MachineState, Any, float], Result]

_ALWAYS: dict[type, Handler] = {
    e.ResetAsked: serving.reset,
    e.ReloadAsked: reloading.take_reload,
    e.RoomChecked: other_start.prepare_if_clear,
    e.OfOther: other_start.follow,
}
_ALIVE: dict[type, Handler] = {
    **_ALWAYS,
    e.BeganServing: serving.serve,
    e.Died: failures.diagnose,
    e.Diagnosed: failures.choose_remedy,
    e.StopAsked: stopping.stop,
}
TRANSITIONS: dict[RunState, dict[type, Handler]] = {
    RunState.WAITING: {
        **_ALWAYS,
        e.Tick: starting.begin_when_due,
        e.ReadinessChecked: starting.start_if_clear,
        e.StopAsked: stopping.stop_at_once,
    },
    RunState.STARTING: {**_ALIVE, e.SpawnFailed: starting.cannot_start},
    RunState.SERVING: {
        **_ALIVE,
        e.Tick: serving.refill_when_stable,
        e.Restored: serving.serve_restored,
        e.Doubted: failures.switch_on_doubt,
    },
    RunState.DRAINING: {
        **_ALWAYS,
        e.Tick: stopping.end_drain,
        e.Drained: stopping.end_drain,
        e.Died: failures.diagnose,
        e.StopAsked: stopping.stop_when_clear,
    },
    RunState.CLEARING: {
        **_ALWAYS,
        e.Diagnosed: failures.choose_remedy,
        e.Cleared: starting.after_clearing,
        e.StopAsked: stopping.stop_when_clear,
    },
    RunState.STOPPING: {
        **_ALWAYS,
        e.Tick: stopping.escalate,
        e.Died: stopping.escalate,
        e.Cleared: starting.after_clearing,
        e.StopAsked: stopping.stop_when_clear,
    },
    RunState.ENDED: {e.ReloadAsked: reloading.take_reload, e.OfOther: other_start.follow},
}


def advance(config: RunConfig, state: MachineState, event: e.Event, now: float) -> Result:
    handler = TRANSITIONS[state.run_state].get(type(event))
    state, actions = handler(config, state, event, now) if handler else (state, [])
    state, more = other_start.tend(config, state, now)
    return state, actions + more
