"""The shield as the supervisor sees it. Without --shield, or where it cannot work, every method does nothing."""

import asyncio
import contextlib
import logging
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import psutil

from vguard.aio import in_thread
from vguard.checkpoint.json_file import DamagedFile, read_json
from vguard.checkpoint.location import ModelUnknown, locate, model_name
from vguard.core.failure import Cause, Diagnosis, Hint
from vguard.core.launch import Launch
from vguard.core.status import Quarantined
from vguard.host.memory import memory_limit
from vguard.launch.endpoint import endpoint
from vguard.settings import Settings
from vguard.shield import placement
from vguard.shield.config import Blame, EngineCrash
from vguard.shield.link import ProxyLink, ShieldUnavailable
from vguard.shield.proxy.process import remove
from vguard.shield.sockets import PrivateAddress, listen

log = logging.getLogger(__name__)

# After these, a traceback in the log is only the API server's report that the engine is gone.
_NO_TRACEBACK = (Cause.SILENT_DEATH, Cause.HANG, Cause.HOST_OOM)
# The load as a whole explains these best, so the remedy gets its chance before any request is suspected.
_LACK_OF_RESOURCES = (
    Cause.GPU_OOM,
    Cause.HOST_OOM,
    Cause.SHM_EXHAUSTED,
    Cause.KV_CACHE_TOO_SMALL,
    Cause.RAY_TIMEOUT,
    Cause.WORKER_TIMEOUT,
)
_NOT_FROM_REQUESTS = (
    Cause.NONE,
    Cause.GPU_HARDWARE,
    Cause.GPU_BUSY,
    Cause.RAY_CLUSTER,
    Cause.DISK_FULL,
    Cause.CORRUPT_OUTPUT,  # it is found some time after it began, so the requests then in flight are no suspects
)


def crash_for_requests(diagnosis: Diagnosis, incident_id: str) -> EngineCrash | None:
    """None if no request can have caused it."""
    cause = diagnosis.cause
    if diagnosis.phase != "serving" or cause in _NOT_FROM_REQUESTS or diagnosis.hints & {Hint.PEER_LOST, Hint.LEAK}:
        return None
    # Resources run out wherever they are next asked for, so the place says nothing.
    traceback = None if cause in (*_NO_TRACEBACK, *_LACK_OF_RESOURCES) else diagnosis.traceback_id
    return EngineCrash(incident_id, traceback or cause.value, suspects_at_once=traceback is not None)


class ShieldHandle:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._epoch_offset = time.time() - time.monotonic()
        self._untried = settings.shield
        self._shield: ProxyLink | None = None
        self._private: PrivateAddress | None = None
        self._leftovers: tuple[str, ...] = ()
        self._launch: Launch | None = None
        self._opening: asyncio.Task[None] | None = None
        self._last_counts: Mapping[str, int] | None = None
        self.resumes: Literal["all", "plain_text"] | None = None
        self.why_no_resume_hook: str | None = None

    @property
    def owns_port(self) -> bool:
        return self._shield is not None

    @property
    def counts(self) -> Mapping[str, int] | None:
        return self._shield.counts if self._shield else self._last_counts

    @property
    def isolating(self) -> int:
        return self._shield.isolating if self._shield else 0

    @property
    def quarantine(self) -> tuple[Quarantined, ...]:
        return tuple(
            Quarantined(ban.routes, tuple(ban.fields), ban.digest, round(ban.until + self._epoch_offset))
            for ban in (self._shield.bans if self._shield else ())
        )

    def lift_quarantine(self) -> bool:
        """Whether anything was quarantined. Suspects are released in any case."""
        if had_any := bool(self.quarantine):
            log.warning("the quarantine is lifted on request")
        if self._shield:
            self._shield.lift_bans()
        return had_any

    async def place(self, launch: Launch) -> Launch:
        """Before each start: `launch` as it is to be run."""
        self._launch, first, self._untried = launch, self._untried, False
        try:
            if first:
                await self._start(launch)
            if self._shield is None or self._private is None:
                return launch
            if self._shield.failed:
                raise ShieldUnavailable("it kept failing")
            self._private.clear()
        except Exception as error:  # whatever it is, vLLM must start
            log.warning(f"running without the shield: {error}")
            await self.close()
            return launch
        changes = placement.moves(launch, self._private.address)
        if first:
            for change in changes:
                log.warning(f"shield: {change}")
        return launch.with_changes(changes)

    async def _start(self, launch: Launch) -> None:
        public = endpoint(launch)
        if reason := placement.why_not(launch, public, self._settings.mode):
            raise ShieldUnavailable(reason)
        self._private = PrivateAddress(as_file=placement.takes_socket_file(launch))
        self._leftovers = self._private.leftovers
        if isinstance(self._private.address, int) and (public.uds or launch.integer("--ssl-cert-reqs")):
            raise ShieldUnavailable(
                "vLLM would need a loopback port, where any local user could get past your access control"
            )
        listener = listen(public)
        if public.uds:
            self._leftovers += (os.path.abspath(public.uds),)
        memory = min(psutil.virtual_memory().total, memory_limit() or sys.maxsize)
        config = placement.config_for(launch, public, self._leftovers, memory)
        self._shield = ProxyLink(listener, config, self._private.address)
        await self._shield.start()

    def forward_requests(self, why_no_resume_hook: str | None, resume_key: str) -> None:
        if self._shield and self._launch:
            self._stop_opening()
            if why_no_resume_hook not in (None, self.why_no_resume_hook) and not self._settings.no_hooks:
                log.warning(f"the shield resumes only streams of plain text: {why_no_resume_hook}")
            self.resumes, self.why_no_resume_hook = "plain_text" if why_no_resume_hook else "all", why_no_resume_hook
            key = None if why_no_resume_hook else resume_key
            self._opening = asyncio.create_task(self._open(self._shield, self._launch, key))

    async def _open(self, shield: ProxyLink, launch: Launch, resume_key: str | None) -> None:
        defaults: Mapping[str, Any] = {}
        # Read only now, when the model is sure to be downloaded. If that fails, requests must still pass.
        with contextlib.suppress(Exception):
            defaults = await asyncio.wait_for(in_thread(lambda: _generation_config(launch)), 2)
        if self._opening is asyncio.current_task():
            shield.up(placement.traits_of(launch, defaults, resume_key))

    def _stop_opening(self) -> None:
        if self._opening:
            self._opening.cancel()
            self._opening = None

    def hold_requests(self) -> None:
        self._stop_opening()
        if self._shield:
            self._shield.down()

    async def crashed(self, diagnosis: Diagnosis, incident_id: str) -> Blame | None:
        """What the crash has shown about a request, if anything."""
        self.hold_requests()
        crash = crash_for_requests(diagnosis, incident_id)
        blame = await self._shield.crashed(crash) if self._shield and crash else None
        if blame:
            log.warning(f"shield: {blame.detail}")
        return blame

    def refuse_requests(self) -> None:
        self._untried = False
        if self._shield:
            self._shield.stopping()

    async def close(self) -> None:
        self._stop_opening()
        if self._shield:
            await self._shield.close()
            self._last_counts = self._shield.counts if self._shield.has_run else None
        if self._private:
            self._private.close()
        remove(self._leftovers)
        self._shield, self._private, self._leftovers = None, None, ()
        self.resumes = self.why_no_resume_hook = None


def _generation_config(launch: Launch) -> Mapping[str, Any]:
    source = launch.text("--generation-config") or "auto"
    try:
        folder = Path(source) if source != "auto" else locate(launch, model_name(launch)).folder
        return (folder and source != "vllm" and read_json(folder / "generation_config.json")) or {}
    except (ModelUnknown, DamagedFile):
        return {}
