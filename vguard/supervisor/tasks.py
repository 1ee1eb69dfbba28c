"""Background jobs whose faults are reported and survived."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

CANCEL_AGAIN = 0.1


def _cancel(task: "asyncio.Task[None]") -> None:
    """Until it has ended: `asyncio.wait_for` and httpx lose a cancellation that comes together with their result."""
    if task.cancel():
        task.get_loop().call_later(CANCEL_AGAIN, _cancel, task)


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
        while self._tasks:
            _cancel(self._tasks.pop())

    async def _run(self, name: str, job: Callable[[], Coroutine[Any, Any, None]], again: bool) -> None:
        pause = 1.0
        while True:
            try:
                return await job()
            except Exception as error:
                if asyncio.current_task() not in self._tasks:  # cancelled, and what it worked on is gone
                    return None
                self._warn(f"{name} failed, which does not stop vLLM: {error!r}")
            if not again:
                return None
            await asyncio.sleep(pause)
            pause = min(4 * pause, 3600)
