"""Decides whether the loss of an engine or worker process is the death of vLLM.

Old releases do not notice such a loss: they log nothing, `/health` stays 200, and requests wait for ever. So each
engine is asked for a token, and the loss is a death if one does not come while an engine's counters stand still.
"""

from collections.abc import Mapping, Sequence
from enum import Enum

from vguard.core.launch import Launch
from vguard.core.samples import EngineSample, ProbeAnswer, ProbeOutcome
from vguard.releases.long_work import is_fault_tolerant

CONFIRM_AFTER = 2.0  # seconds between the two readings of the counters
# A start cannot be probed. There, the loss is confirmed when the rest make no progress for this long.
CONFIRM_AT_START_AFTER = 10.0


class LossVerdict(Enum):
    DEAD = "dead"
    SURVIVED = "survived"
    STILL_MOVING = "the probe may be in a long queue, so look again"
    ASLEEP = "a sleeping engine misses no worker, so look again"
    UNKNOWN = "the probe was turned away"


def may_lose_engines(launch: Launch) -> bool:
    """Whether vLLM is meant to go on without one."""
    return is_fault_tolerant(launch) or bool(launch.switch("--enable-elastic-ep"))


def is_likely_a_helper(uncollected_status: int | None, other_candidates: int) -> bool:
    """Of a lost process that never showed its role. No probe could tell its loss from a long step.

    A helper ends well, or its parent collects it. Releases that miss the loss of an engine leave it uncollected.
    """
    return uncollected_status == 0 or (uncollected_status is None and other_candidates > 0)


def judge_loss(
    answers: Sequence[ProbeAnswer | None], before: Mapping[str, EngineSample], after: Mapping[str, EngineSample]
) -> LossVerdict:
    """`answers` has None for a probe that still waits. The counters are empty where they could not be read."""
    outcomes = {answer.outcome if answer else None for answer in answers}
    if outcomes <= {ProbeOutcome.SERVED, ProbeOutcome.ASLEEP}:
        return LossVerdict.ASLEEP if ProbeOutcome.ASLEEP in outcomes else LossVerdict.SURVIVED
    still = [sample for name, sample in after.items() if name in before and before[name].progress == sample.progress]
    if outcomes & {None, ProbeOutcome.FAILED}:
        if still or not (before and after):
            return LossVerdict.DEAD
        return LossVerdict.STILL_MOVING if None in outcomes else LossVerdict.SURVIVED
    # No probe got as far as an engine. Clients' requests that stand still confirm the loss just as well.
    return LossVerdict.DEAD if any(sample.requests for sample in still) else LossVerdict.UNKNOWN
