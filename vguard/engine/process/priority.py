"""Has a prepared start give way to the one that serves: for the CPU, and if memory runs out.

It becomes the next vLLM, so only what can be undone is done.
"""

import asyncio
import contextlib
import functools
import os
import resource
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

LOW = 10  # a tenth of the share of a normal process. At 19, a busy host would keep it from ever getting ready
_NICEST = 19
_FIRST_TO_KILL = "1000"
_MOST_ROUNDS = 20
_AUTOGROUP_PAUSE = 0.11  # Linux lets an ordinary user change an autogroup ten times a second


@functools.cache
def _can_return_to(nice: int) -> bool:
    allowed = resource.getrlimit(resource.RLIMIT_NICE)[0]
    if allowed == resource.RLIM_INFINITY or allowed >= 20 - nice:
        return True
    worked = threading.Event()

    def try_it() -> None:  # on Linux, a nice value belongs to one thread
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), LOW)
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), nice)
            worked.set()

    with contextlib.suppress(RuntimeError):
        (thread := threading.Thread(target=try_it)).start()
        thread.join()
    return worked.is_set()


class LoweredPriority:
    def __init__(self, pid: int, *, like: int) -> None:
        """`pid` has only just been spawned, so all its processes will inherit this. `like` has the normal values."""
        self._top = pid
        self._nice, self._oom_score, self._has_autogroup = _NICEST, "", False
        with contextlib.suppress(OSError):
            self._oom_score = Path(f"/proc/{like}/oom_score_adj").read_text()
            Path(f"/proc/{pid}/oom_score_adj").write_text(_FIRST_TO_KILL)
        with contextlib.suppress(OSError):
            if (nice := os.getpriority(os.PRIO_PROCESS, like)) < LOW and _can_return_to(nice):
                os.setpriority(os.PRIO_PROCESS, pid, LOW)
                self._nice = nice
        with contextlib.suppress(OSError):  # outside a CPU cgroup, Linux shares the CPU among sessions first
            Path(f"/proc/{pid}/autogroup").write_text(str(LOW))
            self._has_autogroup = True

    async def restore(self, pids: Callable[[], Iterable[int]]) -> None:
        for _ in range(_MOST_ROUNDS):  # a thread that is made meanwhile may inherit the low value
            if not sum(map(self._restore_process, pids())):
                break
        for _ in range(_MOST_ROUNDS if self._has_autogroup else 0):
            try:
                Path(f"/proc/{self._top}/autogroup").write_text("0")
            except BlockingIOError:
                await asyncio.sleep(_AUTOGROUP_PAUSE)
                continue
            except OSError:
                pass
            return

    def _restore_process(self, pid: int) -> int:
        """How many values had to be changed."""
        changed = 0
        with contextlib.suppress(OSError):
            score = Path(f"/proc/{pid}/oom_score_adj")
            if self._oom_score and score.read_text() != self._oom_score:
                score.write_text(self._oom_score)
                changed += 1
        with contextlib.suppress(OSError):
            for thread in map(int, os.listdir(f"/proc/{pid}/task")):
                with contextlib.suppress(OSError):
                    if os.getpriority(os.PRIO_PROCESS, thread) > self._nice:
                        os.setpriority(os.PRIO_PROCESS, thread, self._nice)
                        changed += 1
        return changed
