"""The status, as far as the loop knows it. The journal adds what it counts."""

import os
import time

from vguard.checkpoint.location import model_name
from vguard.core.gpu import Gpu
from vguard.core.status import NextStart, Status
from vguard.policy.machine.steps import prepared
from vguard.policy.state import MachineState, Role, RunConfig, RunState
from vguard.shield.handle import ShieldHandle
from vguard.supervisor.attempt import Attempt
from vguard.watchers.base import Observations


def current_status(
    config: RunConfig,
    state: MachineState,
    attempt: Attempt | None,
    shield: ShieldHandle,
    gpus: tuple[Gpu, ...],
    progressed_at: float,
) -> Status:
    asked = attempt.start.asked if attempt else state.asked
    base, spare = asked.base, asked.facts.spare
    seen = attempt.seen if attempt else Observations()
    awaits_restore = state.run_state is RunState.SERVING and state.awaits_restore
    return Status(
        name="",
        state=state.public,
        pid=os.getpid(),
        started_at=0,
        reason=f"a {state.reload.verb} is being prepared" if _prepares_reload(state) and state.reload else state.reason,
        stage=seen.stage if state.run_state is RunState.STARTING else None,
        stage_since=seen.stage_since if state.run_state is RunState.STARTING else None,
        # Waiting for a restore is the start's work now, so systemd must not time it out.
        progressed_at=time.time() // 10 * 10 if awaits_restore else seen.progressed_at or progressed_at,
        degraded=() if config.observes else state.degraded,
        fixes=(*base.changes, *state.history.pinned),
        next_start=_next_start(config, state),
        shield=shield.counts,
        resumes=shield.resumes,
        resumes_reason=shield.why_no_resume_hook,
        holds_requests=shield.can_hold and not awaits_restore,
        reloading=bool(state.reload or state.failed_reload),
        isolating=shield.isolating,
        quarantine=shield.quarantine,
        gpus=gpus,
        claimed_gpus=(*asked.facts.used_gpus, *((spare.gpus or ()) if spare else ())),
        model=model_name(base),
        load=seen.load,
        warnings=tuple(seen.warnings.values()),
        hangs_unseen=seen.hangs_unseen,
        vllm_pid=attempt.engine.pid if attempt and state.run_state is not RunState.ENDED else None,
        vllm_version=str(base.version) if base.version else None,
        address=config.address,
        exit_status=state.outcome if state.run_state is RunState.ENDED else None,
    )


def _prepares_reload(state: MachineState) -> bool:
    return state.run_state is RunState.SERVING and state.reload is not None


def _next_start(config: RunConfig, state: MachineState) -> NextStart | None:
    if not config.keeps_next_start or state.outcome is not None:
        return None
    if other := prepared(state):
        return NextStart(config.next_kind, "ready" if other.role is Role.READY else "preparing")
    preparation = state.preparation
    return NextStart(config.next_kind, "impossible" if preparation.is_impossible else "waiting", preparation.why_not)
