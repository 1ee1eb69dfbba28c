"""Runs under vLLM's interpreter: does vLLM's imports, waits for its arguments, and then becomes it.

Usage: standby_child.py FD SCRIPT serve | standby_child.py FD -m MODULE. It imports nothing of vguard's.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import resource
import runpy
import select
import sys
import time

# Only what vLLM itself imports before it has read its arguments, or preloads for its own fork server.
COMMAND_LINE = ("main", "benchmark.main", "collect_env", "launch", "openai", "run_batch", "serve")
SERVER = ("vllm.engine.arg_utils", "vllm.entrypoints.chat_utils", "vllm.v1.engine.async_llm")
TOUCHED_GPU = 3
BURST = 0.05


class ImportThrottle:
    """Keeps the imports out of the way of the serving vLLM, until the launch arrives.

    A nice value is used only where it can be taken back, since the next vLLM would keep it. Everywhere, the imports
    rest for as long as they have worked: this sits among the import hooks for that, and finds no module.
    """

    def __init__(self, link: int) -> None:
        self._link = select.poll()
        self._link.register(link, select.POLLIN)
        self._over = False
        self._rested_at = time.process_time()
        self._nice = os.getpriority(os.PRIO_PROCESS, 0)
        self._oom_score = _set_oom_score("1000")  # if memory runs out, the kernel takes this process first
        self._niced = _can_return_to(self._nice)
        if self._niced:
            os.setpriority(os.PRIO_PROCESS, 0, 19)

    def find_spec(self, *_: object) -> None:
        worked = time.process_time() - self._rested_at
        if not self._over and worked > BURST:
            if self._link.poll(worked * 1000):
                self.end()
            self._rested_at = time.process_time()

    def end(self) -> None:
        self._over = True
        if self._oom_score:
            _set_oom_score(self._oom_score)
        for thread in os.listdir("/proc/self/task") if self._niced else ():
            with contextlib.suppress(ProcessLookupError):
                os.setpriority(os.PRIO_PROCESS, int(thread), self._nice)


def _can_return_to(nice: int) -> bool:
    allowed = resource.getrlimit(resource.RLIMIT_NICE)[0]
    if allowed == resource.RLIM_INFINITY or allowed >= 20 - nice:
        return True
    try:
        os.setpriority(os.PRIO_PROCESS, 0, nice - 1)
    except OSError:
        return False
    return nice > -20


def _set_oom_score(score: str) -> str | None:
    """Returns what it was."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        before = file.read().decode()
        file.seek(0)
        file.write(score.encode())
        return before
    return None


def _import(name: str) -> None:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # else this release does not have it
            raise


def main() -> None:
    link, (first, second) = int(sys.argv[1]), sys.argv[2:]
    os.set_inheritable(link, False)
    as_module = first == "-m"
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if as_module else os.path.dirname(os.path.realpath(first))
    sys.argv = [second] if as_module else [first, second]

    throttle = ImportThrottle(link)
    sys.meta_path.insert(0, throttle)
    for name in SERVER if as_module else (*(f"vllm.entrypoints.cli.{name}" for name in COMMAND_LINE), *SERVER):
        _import(name)
    sys.meta_path.remove(throttle)
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        sys.exit(TOUCHED_GPU)

    with contextlib.suppress(OSError):
        os.write(link, b"r")
    with open(link, "rb") as stream:
        order = stream.readline()
    if not order:
        return
    throttle.end()
    sys.argv += json.loads(order)
    importlib.invalidate_caches()
    with contextlib.suppress(ImportError):  # so that `ps` shows what it would after a cold start
        title = " ".join([sys.executable, *(["-m"] if as_module else []), *sys.argv])
        importlib.import_module("setproctitle").setproctitle(title)
    if as_module:
        runpy.run_module(second, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    main()
