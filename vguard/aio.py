"""Blocking calls, kept off the loop."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


async def in_thread(call: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, but a call that never returns (a dead mount, a wedged driver) cannot block the exit."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


def to_next_beat(period: float) -> float:
    """Seconds until the monotonic clock next passes a multiple of `period`; never next to none."""
    left = period - time.monotonic() % period
    return left if left > period / 10 else left + period


CANCEL_AGAIN = 0.1


def _cancel(task: "asyncio.Task[None]") -> None:
    """Until it has ended: `asyncio.wait_for` and httpx lose a cancellation that comes together with their result."""
    if task.cancel():
        task.get_loop().call_later(CANCEL_AGAIN, _cancel, task)


class BackgroundJobs:
    def __init__(self) -> None:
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
                log.warning(f"{name} failed, which does not stop vLLM: {error!r}")
            if not again:
                return None
            await asyncio.sleep(pause)
            pause = min(4 * pause, 3600)
