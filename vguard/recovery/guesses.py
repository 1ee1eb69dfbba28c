"""A guess is a remedy for a failure whose cause is not known. It costs little, and it expires."""

from dataclasses import replace

from vguard.core.failure import Cause
from vguard.core.history import AppliedRemedy, History, PastFailure
from vguard.core.launch import Value

LEAST_SHARE = 0.5  # of a limit, that all guesses together leave

# These causes say how vLLM ended and not why. Each has the remedies that answer what the evidence does show.
_UNEXPLAINED: dict[Cause, tuple[str, ...]] = {
    Cause.SILENT_DEATH: (),
    Cause.HANG: ("larger-batch",),
    Cause.WORKER_TIMEOUT: ("step-timeout",),
    Cause.RAY_TIMEOUT: ("ray-timeouts", "mp-backend"),
    Cause.NCCL_ERROR: ("no-multicast",),
    Cause.CUDA_FAULT: (),
    Cause.ENGINE_BUG: (),
    Cause.CORRUPT_OUTPUT: (),
}


def is_unexplained(failure: PastFailure) -> bool:
    """A failed start is left out: the remedy without which vLLM did not start, and with which it did, is no guess."""
    return failure.phase == "serving" and failure.cause in _UNEXPLAINED


def is_guess(step: AppliedRemedy) -> bool:
    return is_unexplained(step.failure) and step.remedy not in _UNEXPLAINED[step.failure.cause]


def share_left(history: History, name: str) -> float:
    """What the guesses in force have left of a limit."""
    share = 1.0
    for change in (change for step in history.steps if is_guess(step) for change in step.changes):
        old, new = _amount(change.old), _amount(change.new)
        if change.name == name and 0 < new < old:
            share *= new / old
    return share


def _amount(value: Value) -> float:
    if isinstance(value, str):
        return float(value) if value.isdecimal() else 0
    return value if isinstance(value, int | float) else 0


def steps_without_guesses(history: History) -> tuple[AppliedRemedy, ...]:
    """The other steps. One that went on from a guess's value now goes on from the value before that guess."""
    kept: list[AppliedRemedy] = []
    before_guess: dict[str, Value] = {}
    for step in history.steps:
        if is_guess(step):
            before_guess = {change.name: change.old for change in step.changes} | before_guess
        else:
            changes = (replace(change, old=before_guess.pop(change.name, change.old)) for change in step.changes)
            kept.append(replace(step, changes=tuple(changes)))
    return tuple(kept)
