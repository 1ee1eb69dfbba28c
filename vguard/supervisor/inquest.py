"""Asks everybody who may know why a start died: its log, the host, Ray and the shield."""

import asyncio
import contextlib
import time
from dataclasses import replace
from functools import partial

from vguard.host.threads import in_thread
from vguard.launch.model_files import read_model
from vguard.model.facts import ModelFacts
from vguard.model.failure import Cause, Diagnosis, Scene
from vguard.model.gpu import Gpu
from vguard.recovery.plan import Context
from vguard.supervisor.attempt import Attempt
from vguard.supervisor.events import Diagnosed, Died, Record
from vguard.supervisor.gate import Gate
from vguard.supervisor.journal import Journal
from vguard.supervisor.shield_glue import ShieldGlue
from vguard.supervisor.state import Policy


class Inquest:
    def __init__(
        self, policy: Policy, model: ModelFacts | None, gate: Gate, shield: ShieldGlue, journal: Journal
    ) -> None:
        self._policy, self._model, self._gate, self._shield, self._journal = policy, model, gate, shield, journal
        # Time, GPUs and details of each incident, until the state machine has decided what to do about it.
        self._findings: dict[str, tuple[float, tuple[Gpu, ...], tuple[str, ...]]] = {}

    async def examine(self, attempt: Attempt, death: Died, *, kill: bool) -> Diagnosed:
        """Always comes to an answer, if only that the cause is unknown."""
        at, key, settings = time.time(), self._journal.new_id(), self._policy.settings
        scene = Scene("serving" if attempt.engine.has_served else "startup", death.exit_status, hang=death.hang)
        diagnosis = Diagnosis(Cause.SILENT_DEATH, scene.phase, death.reason)
        context = Context(settings.degrade, at, stable_after=settings.stable_after)
        launch, pin = attempt.engine.launch, None
        try:
            diagnosis, scene = await attempt.examine(scene, kill=kill)
            context = replace(
                context, gpus=scene.gpus, idle_seconds=scene.idle_seconds, model=await self._model_facts()
            )
            context = replace(context, private_ray=await in_thread(partial(self._gate.private_ray, launch)))
            ask_ray = partial(self._gate.second_opinion, diagnosis, launch, tuple(attempt.pids), attempt.began)
            diagnosis = await in_thread(ask_ray)
            pin = await self._shield.crashed(diagnosis, key)
        except Exception as error:
            self._journal.say(f"the diagnosis is incomplete: {error!r}")
        details = scene.hang.details if scene.hang else ()
        if pin:
            details += (pin.detail,)
            for earlier in pin.incident_ids:
                self._journal.add_detail(earlier, pin.detail)
        self._findings[key] = (at, scene.gpus, details)
        return Diagnosed(key, diagnosis, context, pin.incident_ids if pin else (), attempt.from_standby)

    def record(self, record: Record) -> None:
        self._journal.record(record, *self._findings.pop(record.incident_id))

    async def _model_facts(self) -> ModelFacts | None:
        if self._model is None:  # vLLM may have downloaded it since preflight
            with contextlib.suppress(Exception):
                self._model = (await asyncio.wait_for(in_thread(partial(read_model, self._policy.base)), 2)).model
        return self._model
