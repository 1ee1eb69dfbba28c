"""Spawns a start: behind the shield, with its hooks, and with the --config that was checked."""

import logging
from collections.abc import Callable

from vguard.engine.engine import Engine
from vguard.engine.hooks import HookLink, hooks_for, loading_changes
from vguard.engine.output.outlet import Outlets
from vguard.launch.endpoint import endpoint
from vguard.policy.events import StartEvent
from vguard.policy.state import RunConfig, Start
from vguard.shield.handle import ShieldHandle
from vguard.supervisor.attempt import Attempt
from vguard.supervisor.clock import WatchClock
from vguard.supervisor.sources import Sources

log = logging.getLogger(__name__)


class Launcher:
    def __init__(
        self,
        config: RunConfig,
        shield: ShieldHandle,
        outlets: Outlets,
        clock: WatchClock,
        post: Callable[[Attempt, StartEvent], None],
    ) -> None:
        self._config, self._shield, self._outlets, self._clock, self._post = config, shield, outlets, clock, post
        self._announced: set[str] = set()

    async def spawn(self, start: Start, sources: Sources, beside: Attempt | None, *, prepares: bool) -> Attempt:
        """`beside` is the start that exists already. Raises whatever keeps the command from running."""
        settings = self._config.settings
        stamp = await sources.stamp(start.launch) if prepares else None
        launch = await sources.with_checked_config(start.launch)
        placed = await self._shield.place(launch, beside.placed if beside else None)
        names = hooks_for(settings, launch, shielded=self._shield.owns_port)
        hooks = HookLink(names, parks=prepares and self._config.next_kind == "standby")
        for change in (*start.asked.draining, *(loading_changes(launch) if names else ())):
            if str(change) not in self._announced:
                self._announced.add(str(change))
                log.warning(f"change {change}")
        public = endpoint(launch)
        taken = None if placed.address else public.uds or public.port
        engine = await Engine.start(placed.launch, self._outlets, hooks, taken_address=taken, holds_output=prepares)
        attempt = Attempt(start, engine, placed, sources.install, settings, self._clock, self._post)
        if prepares and beside:
            attempt.stand_back(beside, stamp)
        return attempt
