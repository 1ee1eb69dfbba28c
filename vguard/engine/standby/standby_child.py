"""Runs under vLLM's interpreter: does vLLM's imports, waits for its arguments, and then becomes it.

Started through `run_child`, with the arguments `FD SCRIPT serve` or `FD -m MODULE`. It must work on Python 3.9.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import resource
import runpy
import select
import sys
import time
from typing import NamedTuple

from vguard.messages import MessageCodec

# Only what vLLM itself imports before it has read its arguments, or preloads for its own fork server.
COMMAND_LINE = ("main", "benchmark.main", "collect_env", "launch", "openai", "run_batch", "serve")
SERVER = ("vllm.engine.arg_utils", "vllm.entrypoints.chat_utils", "vllm.v1.engine.async_llm")
TOUCHED_GPU = 3  # the exit status if the imports initialised CUDA
BURST_SECONDS = 0.05  # of CPU time, between two rests of the imports


class ImportsDone(NamedTuple):
    pass


class BecomeVllm(NamedTuple):
    arguments: tuple[str, ...]  # those after `serve` or the module's name


REPORTS: MessageCodec[ImportsDone] = MessageCodec(ImportsDone)
ORDERS: MessageCodec[BecomeVllm] = MessageCodec(BecomeVllm)


class ImportThrottle:
    """Slows the imports so that they take little CPU from the serving vLLM, until the order to start arrives.

    The process lowers its priority only if it may raise it again, since it becomes the next vLLM. In any case the
    imports rest for as long as they have worked. For that, this object is an import hook that never finds a module.
    """

    def __init__(self, link: int) -> None:
        self._link = select.poll()
        self._link.register(link, select.POLLIN)
        self._ended = False
        self._rested_at = time.process_time()
        self._nice = os.getpriority(os.PRIO_PROCESS, 0)
        self._oom_score = _swap_oom_score("1000")  # if memory runs out, the kernel takes this process first
        self._niced = _can_return_to(self._nice)
        if self._niced:
            os.setpriority(os.PRIO_PROCESS, 0, 19)

    def find_spec(self, *_: object) -> None:
        worked = time.process_time() - self._rested_at
        if not self._ended and worked > BURST_SECONDS:
            if self._link.poll(worked * 1000):
                self.end()
            self._rested_at = time.process_time()

    def end(self) -> None:
        self._ended = True
        if self._oom_score:
            _swap_oom_score(self._oom_score)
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


def _swap_oom_score(score: str) -> str | None:
    """Sets this process's OOM score adjustment. Returns the previous one, or None if it cannot be set."""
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
        sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(first)))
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
        os.write(link, REPORTS.encode(ImportsDone()))
    with open(link, "rb") as stream:
        order = next(ORDERS.read(stream), None)
    if order is None:
        return
    throttle.end()
    sys.argv += order.arguments
    importlib.invalidate_caches()
    with contextlib.suppress(ImportError):  # so that `ps` shows what it would after a cold start
        title = " ".join([sys.executable, *(["-m"] if as_module else []), *sys.argv])
        importlib.import_module("setproctitle").setproctitle(title)
    if as_module:
        runpy.run_module(second, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(first, run_name="__main__")
