"""Asks everybody who may know why a start died: its log, the host, Ray and the shield."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace
from functools import partial

from vguard.aio import in_thread
from vguard.checkpoint.files import read_model
from vguard.core.facts import ModelFacts
from vguard.core.failure import Cause, Diagnosis, HostEvidence
from vguard.core.gpu import Gpu
from vguard.policy.events import Diagnosed, Died, RecordIncident
from vguard.policy.state import RunConfig
from vguard.recovery.situation import RecoveryContext
from vguard.shield.handle import ShieldHandle
from vguard.supervisor.attempt import Attempt
from vguard.supervisor.journal import Journal
from vguard.supervisor.readiness import Readiness

log = logging.getLogger(__name__)


class Postmortem:
    def __init__(
        self, config: RunConfig, model: ModelFacts | None, readiness: Readiness, shield: ShieldHandle, journal: Journal
    ) -> None:
        self._config, self._model, self._readiness, self._shield, self._journal = (
            config,
            model,
            readiness,
            shield,
            journal,
        )
        # Time, GPUs and details of each incident, until the state machine has decided what to do about it.
        self._findings: dict[str, tuple[float, tuple[Gpu, ...], tuple[str, ...]]] = {}

    async def examine(self, attempt: Attempt, death: Died, *, kill: bool) -> Diagnosed:
        """Always comes to an answer, if only that the cause is unknown."""
        at, key, settings = time.time(), self._journal.new_id(), self._config.settings
        host = HostEvidence("serving" if attempt.engine.has_served else "startup", death.exit_status, hang=death.hang)
        diagnosis = Diagnosis(Cause.SILENT_DEATH, host.phase, death.reason)
        context = RecoveryContext(settings.degrade, at, stable_after=settings.stable_after)
        launch, blame = attempt.engine.launch, None
        try:
            diagnosis, host = await attempt.examine(host, kill=kill)
            context = replace(context, gpus=host.gpus, idle_seconds=host.idle_seconds, model=await self._model_facts())
            context = replace(context, private_ray=await in_thread(partial(self._readiness.private_ray, launch)))
            ask_ray = partial(self._readiness.second_opinion, diagnosis, launch, tuple(attempt.pids), attempt.began)
            diagnosis = await in_thread(ask_ray)
            blame = await self._shield.crashed(diagnosis, key)
        except Exception as error:
            log.warning(f"the diagnosis is incomplete: {error!r}")
        details = host.hang.details if host.hang else ()
        if blame:
            details += (blame.detail,)
            for earlier in blame.incident_ids:
                self._journal.add_detail(earlier, blame.detail)
        self._findings[key] = (at, host.gpus, details)
        return Diagnosed(key, diagnosis, context, blame.incident_ids if blame else (), attempt.from_standby)

    def record(self, record: RecordIncident) -> None:
        self._journal.record(record, *self._findings.pop(record.incident_id))

    async def _model_facts(self) -> ModelFacts | None:
        if self._model is None:  # vLLM may have downloaded it since preflight
            with contextlib.suppress(Exception):
                self._model = (await asyncio.wait_for(in_thread(partial(read_model, self._config.base)), 2)).model
        return self._model
