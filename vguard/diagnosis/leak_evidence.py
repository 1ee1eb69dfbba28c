"""Adds what is known of the growth of host memory before a death."""

from dataclasses import replace

from vguard.core.failure import Cause, Diagnosis, Evidence, Hint, Leak
from vguard.core.text import duration, size

# The most room that may have been left, as a share of the growth. With more, a burst of load did most of the harm.
# A death without a cause is put down to the leak only if memory was nearly gone, as when systemd-oomd kills.
_ROOM_LEFT = {Cause.HOST_OOM: 1.0, Cause.SILENT_DEATH: 0.25}
AFTER_A_LEAK = ", after a leak of host memory"  # ends the summary, by which `explain` knows it again
LEAK_ADVICE = (
    "Smaller batches do not help against a leak. Look for a fix in a later vLLM, or in a plugin or KV connector that "
    "you use. Until then, run `vguard restart` when the warning comes; a higher memory limit makes that rarer."
)


def with_leak(diagnosis: Diagnosis, leak: Leak | None) -> Diagnosis:
    share = _ROOM_LEFT.get(diagnosis.cause)
    if leak is None or share is None or Hint.PEER_LOST in diagnosis.hints:
        return diagnosis
    seen = f"vLLM's host memory grew steadily by {size(leak.grown)} in {duration(leak.seconds)}"
    evidence = Evidence(None, f"{seen}, which left {size(leak.room)}")
    if leak.room > share * leak.grown:
        return replace(diagnosis, evidence=(*diagnosis.evidence, evidence))
    return replace(
        diagnosis,
        summary=diagnosis.summary + AFTER_A_LEAK,
        advice=LEAK_ADVICE,
        evidence=(evidence, *diagnosis.evidence),
        hints=diagnosis.hints | {Hint.LEAK},
    )
