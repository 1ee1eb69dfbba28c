"""The shield as the supervisor sees it. Without --shield, or where it cannot work, every method does nothing."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from vguard.aio import in_thread
from vguard.checkpoint.json_file import DamagedFile, read_json
from vguard.checkpoint.location import ModelUnknown, locate, model_name
from vguard.core.failure import Cause, Diagnosis
from vguard.core.launch import Launch
from vguard.host.memory import memory_limit
from vguard.launch.endpoint import endpoint
from vguard.settings import Settings
from vguard.shield import placement
from vguard.shield.config import Blame
from vguard.shield.link import ProxyLink, ShieldUnavailable
from vguard.shield.proxy.process import remove
from vguard.shield.sockets import PrivateAddress, listen

log = logging.getLogger(__name__)

# After these, a traceback in the log is only the API server's report that the engine is gone.
_NO_TRACEBACK = (Cause.SILENT_DEATH, Cause.HANG, Cause.HOST_OOM)


class ShieldHandle:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._untried = settings.shield
        self._shield: ProxyLink | None = None
        self._private: PrivateAddress | None = None
        self._leftovers: tuple[str, ...] = ()
        self._launch: Launch | None = None
        self._opening: asyncio.Task[None] | None = None
        self._last_counts: Mapping[str, int] | None = None

    @property
    def owns_port(self) -> bool:
        return self._shield is not None

    @property
    def counts(self) -> Mapping[str, int] | None:
        return self._shield.counts if self._shield else self._last_counts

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

    def forward_requests(self) -> None:
        if self._shield and self._launch:
            self._stop_opening()
            self._opening = asyncio.create_task(self._open(self._shield, self._launch))

    async def _open(self, shield: ProxyLink, launch: Launch) -> None:
        defaults: Mapping[str, Any] = {}
        # Read only now, when the model is sure to be downloaded. If that fails, requests must still pass.
        with contextlib.suppress(Exception):
            defaults = await asyncio.wait_for(in_thread(lambda: _generation_config(launch)), 2)
        if self._opening is asyncio.current_task():
            shield.up(placement.traits_of(launch, defaults))

    def _stop_opening(self) -> None:
        if self._opening:
            self._opening.cancel()
            self._opening = None

    def hold_requests(self) -> None:
        self._stop_opening()
        if self._shield:
            self._shield.down()

    async def crashed(self, diagnosis: Diagnosis, incident_id: str) -> Blame | None:
        """The crashes, this one among them, that one request is now known to have caused."""
        self.hold_requests()
        if self._shield is None or diagnosis.phase != "serving" or diagnosis.cause is Cause.NONE:
            return None
        traceback = None if diagnosis.cause in _NO_TRACEBACK else diagnosis.traceback_id
        blame = await self._shield.crashed(incident_id, traceback)
        if blame and not blame.incident_ids:
            log.warning(
                f"shield: the crash was {blame.detail}; it counts all the same, since so many requests cause one"
            )
            return None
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


def _generation_config(launch: Launch) -> Mapping[str, Any]:
    source = launch.text("--generation-config") or "auto"
    try:
        folder = Path(source) if source != "auto" else locate(launch, model_name(launch)).folder
        return (folder and source != "vllm" and read_json(folder / "generation_config.json")) or {}
    except (ModelUnknown, DamagedFile):
        return {}
