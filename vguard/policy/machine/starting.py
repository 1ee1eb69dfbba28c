"""From one start's end to the next one's spawn."""

from dataclasses import replace

from vguard.core import exits
from vguard.core.failure import Cause
from vguard.core.text import duration
from vguard.policy.events import Action, CheckReadiness, Cleared, ReadinessChecked, Say, Spawn, SpawnFailed, Swap, Tick
from vguard.policy.machine.serving import serve
from vguard.policy.machine.steps import Result, back_off, end, enter, fail_reload, give_up, prepared, wanted_start
from vguard.policy.state import MachineState, ObstacleWait, RunConfig, RunState

READINESS_INTERVAL = 1.0
SPAWN_TIMEOUT = 120.0
SPAWN_INTERVAL = 2.0
WAIT_REMINDER = 30.0
WAIT_UPDATE = 3.0  # least time between two lines on one wait: figures such as free memory change at every check


def after_clearing(config: RunConfig, state: MachineState, event: Cleared, now: float) -> Result:
    has_spare = config.next_kind == "spare" and prepared(state)
    if event.remains and not has_spare:
        return give_up(state, now, f"the last start would not go away: {event.remains}")
    if state.outcome is not None:
        return end(state, now, state.outcome, state.reason if state.outcome else "stopped on request")
    was_good_launch = state.running is None or state.running.asked.number == state.asked.number
    if state.run_state is RunState.STOPPING or state.reload or not was_good_launch:
        return enter(state, RunState.WAITING, now, now), []
    pause = back_off(state.streak)
    line = f"restart {state.starts}" + (f" in {duration(pause)}" if pause else "")
    line += f" ({state.spent} of {config.settings.max_restarts} spent)"
    return enter(state, RunState.WAITING, now, now + pause, streak=state.streak + 1), [Say(line)]


def begin_when_due(config: RunConfig, state: MachineState, _: Tick, now: float) -> Result:
    if state.due is None or now < state.due:
        return state, []
    if config.next_kind == "spare" and prepared(state):  # it has its GPUs already
        return _start(config, state, now, [])
    start = wanted_start(config, state, on_spare_gpus=state.on_spare_gpus)
    return replace(state, due=None), [CheckReadiness(start)]


def start_if_clear(config: RunConfig, state: MachineState, event: ReadinessChecked, now: float) -> Result:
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
        if not obstacle.certain:
            return _start(config, state, now, [Say(f"starting all the same: {problem}")])
        if state.reload:
            return _go_back(state, now, problem)
        return give_up(state, now, problem, hopeless=obstacle.cause is Cause.ENVIRONMENT)
    reason = f"waiting for {obstacle.text}"
    state = replace(state, due=now + READINESS_INTERVAL, reason=reason, wait=wait)
    if obstacle.cause in (Cause.GPU_BUSY, Cause.GPU_HARDWARE) and _has_idle_gpus(config, state):
        state = replace(state, on_spare_gpus=not state.on_spare_gpus)
    if now - wait.said < (WAIT_REMINDER if obstacle.text == wait.text else WAIT_UPDATE):
        return state, []
    state = replace(state, wait=replace(wait, text=obstacle.text, said=now))
    return state, [Say(f"{reason}; up to {duration(obstacle.timeout - waited)} more")]


def _has_idle_gpus(config: RunConfig, state: MachineState) -> bool:
    return config.next_kind == "spare" and state.other is None and state.starts > 0


def _go_back(state: MachineState, now: float, why: str) -> Result:
    state = enter(state, RunState.WAITING, now, now, wait=ObstacleWait(), spawn_failing_since=None)
    return fail_reload(state, why)


def _start(config: RunConfig, state: MachineState, now: float, actions: list[Action]) -> Result:
    state = enter(state, RunState.STARTING, now, starts=state.starts + 1, wait=ObstacleWait(), reason="starting vLLM")
    if (other := prepared(state)) is None:
        start = wanted_start(config, state, on_spare_gpus=state.on_spare_gpus)
        return replace(state, running=start, from_prepared=False), [*actions, Spawn(start)]
    state = replace(state, running=other.start, from_prepared=True, on_spare_gpus=other.start.on_spare_gpus, other=None)
    origin = config.next_kind if config.keeps_next_start else "parked start"
    actions += [Swap(), Say(f"starting from the {origin}", routine=True)]
    state, served = serve(config, state, other.came_up, now) if other.came_up else (state, [])
    return state, actions + served


def cannot_start(config: RunConfig, state: MachineState, event: SpawnFailed, now: float) -> Result:
    """A lack of processes, memory or descriptors may pass. So may the absence of a command that has run before."""
    is_first = state.spawn_failing_since is None
    since = now if state.spawn_failing_since is None else state.spawn_failing_since
    state = replace(state, starts=state.starts - 1)
    if state.reload:
        return _go_back(state, now, event.reason)
    is_overdue = now - since >= SPAWN_TIMEOUT
    if event.not_found and (is_overdue or state.starts == 0):
        return end(state, now, exits.NOT_FOUND, event.reason)
    if is_overdue or config.observes:
        return give_up(state, now, event.reason)
    state = enter(state, RunState.WAITING, now, now + SPAWN_INTERVAL, spawn_failing_since=since, reason=event.reason)
    return state, [Say(f"{event.reason}; trying again for up to {duration(SPAWN_TIMEOUT)}")] if is_first else []
