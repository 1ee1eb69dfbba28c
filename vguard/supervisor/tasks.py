"""Background jobs whose faults are reported and survived."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any


class Jobs:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, name: str, job: Callable[[], Coroutine[Any, Any, None]], *, again: bool = False) -> None:
        """With `again`, a job that fails is begun anew, after a pause that grows."""
        task = asyncio.create_task(self._run(name, job, again))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _run(self, name: str, job: Callable[[], Coroutine[Any, Any, None]], again: bool) -> None:
        pause = 1.0
        while True:
            try:
                return await job()
            except Exception as error:
                self._warn(f"{name} failed, which does not stop vLLM: {error!r}")
            if not again:
                return None
            await asyncio.sleep(pause)
            pause = min(4 * pause, 3600)
