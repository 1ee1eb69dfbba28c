"""Taking back a remedy that broke the start. What is taken back is barred, so it is not tried again."""

from dataclasses import replace

from vguard.core.failure import Cause
from vguard.core.history import AppliedRemedy, History
from vguard.recovery import names
from vguard.recovery.history_updates import settings_digest, without
from vguard.recovery.situation import raises

# Causes that do not occur by chance. If the launch served without the last remedy, they are that remedy's fault.
_REPEATABLE = (
    Cause.COMPILE_ERROR,
    Cause.CUDA_FAULT,
    Cause.ENGINE_BUG,
    Cause.ENVIRONMENT,
    Cause.MODEL_UNSUPPORTED,
    Cause.MULTIMODAL_MISMATCH,
    Cause.SHM_EXHAUSTED,
)
# The cuts that lead to each of these causes.
_CUTS = {
    Cause.KV_CACHE_TOO_SMALL: (names.UTILIZATION, names.KV_BYTES),
    Cause.MULTIMODAL_MISMATCH: (names.BATCH,),
}


def known_to_fail(history: History) -> bool:
    return settings_digest(history) in history.failed_starts


def undo_cut(history: History, cause: Cause) -> History | None:
    """Take back the latest cut that `cause` follows from, and keep the rest of its step."""
    for index, step in reversed(list(enumerate(history.steps))):
        for change in step.changes:
            if change.name in _CUTS.get(cause, ()):
                steps = (*history.steps[:index], *without(step, [change.name]), *history.steps[index + 1 :])
                undone = replace(history, steps=steps, barred=(*history.barred, change))
                return None if raises(change) or known_to_fail(undone) else undone
    return None


def to_blame(history: History, cause: Cause, failed_before: bool) -> AppliedRemedy | None:
    """The last step, if it has never served and this failure to start points at it."""
    if not history.steps or (step := history.steps[-1]).proven:
        return None
    if cause is Cause.INVALID_ARGS:
        return step
    if cause is Cause.SHM_EXHAUSTED and any(change.name == names.BACKEND for change in step.changes):
        return step
    if step.failure.phase != "serving":
        return None  # the start failed without it too, and may only have got further
    needs_more_memory = any(raises(change) or change.name == names.USE_V1 for change in step.changes)
    if needs_more_memory and cause in (Cause.GPU_OOM, Cause.KV_CACHE_TOO_SMALL):
        return step
    return step if cause in _REPEATABLE or failed_before else None


def undo_step(history: History) -> History:
    return replace(history, steps=history.steps[:-1], barred=(*history.barred, *history.steps[-1].changes))


def retreat(history: History, cause: Cause) -> History | None:
    """With no remedy left: back to the latest settings that are not known to fail, if there are any."""
    # Steps that have served are not to blame, unless vLLM has been swapped for one that rejects them.
    while history.steps and (not history.steps[-1].proven or cause is Cause.INVALID_ARGS):
        history = undo_step(history)
        if not known_to_fail(history):
            return history
    return None
