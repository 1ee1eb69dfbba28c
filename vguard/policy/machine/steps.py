"""What the parts of the state machine share."""

from dataclasses import replace
from typing import Any

from vguard.core import exits
from vguard.core.history import History
from vguard.launch.edit import on_gpus
from vguard.policy.events import Action, ReloadEnded, Say, TurnRequestsAway
from vguard.policy.exit_status import give_up_status
from vguard.policy.state import (
    AskedLaunch,
    MachineState,
    OtherStart,
    Preparation,
    Role,
    RunConfig,
    RunState,
    Start,
)

LONGEST_BACK_OFF = 60.0

Result = tuple[MachineState, list[Action]]


def back_off(streak: int) -> float:
    """The pause before the restart that follows this many earlier failures."""
    return 0.0 if streak == 0 else min(2.0 ** min(streak - 1, 10), LONGEST_BACK_OFF)


def enter(
    state: MachineState, run_state: RunState, now: float, due: float | None = None, **fields: Any
) -> MachineState:
    if run_state not in (RunState.WAITING, RunState.STARTING):
        fields["spawn_failing_since"] = None
    return replace(state, run_state=run_state, since=now, due=due, **fields)


def settle(state: MachineState, outcome: int) -> Result:
    """Decide that vguard will exit with this status, unless its exit is already decided."""
    if state.outcome is not None:
        return state, []
    state, answers = cancel_reload(state, "vguard is giving up" if outcome else "vguard is stopping")
    return replace(state, outcome=outcome), [TurnRequestsAway(), *answers]


def end(state: MachineState, now: float, outcome: int, reason: str) -> Result:
    line = f"giving up with status {outcome}: {reason}" if outcome else reason
    state, actions = settle(state, outcome)
    return enter(state, RunState.ENDED, now, outcome=outcome, reason=reason), [*actions, Say(line, routine=not outcome)]


def give_up(state: MachineState, now: float, reason: str, *, hopeless: bool = False) -> Result:
    return end(state, now, give_up_status(state.history, hopeless=hopeless), reason)


def cancel_reload(state: MachineState, why: str) -> Result:
    """Answers whoever still waits for a reload."""
    answers: list[Action] = []
    if failed := state.failed_reload:
        answers.append(replace(failed, text=f"{failed.text}; {why}"))
    if reload := state.reload:
        answers.append(ReloadEnded(reload.asked.number, exits.TRY_LATER, f"the {reload.verb} was not finished: {why}"))
    return replace(state, reload=None, failed_reload=None), answers


def fail_reload(state: MachineState, why: str) -> Result:
    """From here on `asked` is wanted again. The answer waits until that serves."""
    if (reload := state.reload) is None:
        return state, []
    answer = ReloadEnded(reload.asked.number, exits.TRY_LATER, f"the {reload.verb} failed: {why}")
    state = replace(state, reload=None, preparation=Preparation())
    if state.run_state is RunState.SERVING:
        answer = replace(answer, text=f"{answer.text}; the old launch still serves")
        return state, [Say(answer.text), answer]
    return replace(state, failed_reload=answer), [Say(f"{answer.text}; going back to the last launch that served")]


def wanted_launch(state: MachineState) -> tuple[AskedLaunch, History]:
    reload = state.reload
    return (reload.asked, reload.history or state.history) if reload else (state.asked, state.history)


def wanted_start(config: RunConfig, state: MachineState, *, on_spare_gpus: bool) -> Start:
    asked, history = wanted_launch(state)
    if config.observes:
        return Start(asked, asked.base)
    launch = asked.base.with_changes((*asked.draining, *history.changes))
    return Start(
        asked, on_gpus(launch, config.settings.spare_gpus) if on_spare_gpus else launch, history.degraded, on_spare_gpus
    )


def is_on_trial(state: MachineState, start: Start) -> bool:
    """Whether it is the start of the reload that is under way."""
    return state.reload is not None and start.asked.number == state.reload.asked.number


def prepared(state: MachineState) -> OtherStart | None:
    """The other start, if it can be the next."""
    other, (asked, history) = state.other, wanted_launch(state)
    if other is None or other.role not in (Role.PREPARING, Role.READY) or state.outcome is not None:
        return None
    has_remedies = other.is_taken_as_it_is or other.start.degraded == history.degraded
    return other if has_remedies and other.start.asked.number == asked.number else None


def ready_spare(config: RunConfig, state: MachineState) -> OtherStart | None:
    other = prepared(state)
    return other if other and other.role is Role.READY and config.next_kind == "spare" else None
