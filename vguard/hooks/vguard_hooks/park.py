"""Holds a start just before its workers touch their devices, until vguard releases it.

A start that is not to park passes straight through. It still notes which modules it imports on the way up, so that
the next start can import them while it waits.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from . import link

_WORKER_MODULES = ("vllm.v1.worker.worker_base", "vllm.worker.worker_base")


class _Parking:
    def __init__(self) -> None:
        self._is_released = not link.SETUP["parks"]
        self._imported: dict[str, None] = {}  # in the order in which the imports began
        self._has_device = False
        self._listens_in: int | None = None  # a pid, since a forked child lacks the thread
        self._for_worker: queue.SimpleQueue[dict[str, Any]] | None = None
        self._binds: list[Callable[[], None]] = []
        self._binding = threading.Lock()
        os.register_at_fork(after_in_child=self._leave_binding_to_parent)

    def _leave_binding_to_parent(self) -> None:
        """The two share the socket, which can be bound only once."""
        self._binds, self._binding = [], threading.Lock()

    def find_spec(self, name: str, *_: object) -> None:
        """As an import hook, which finds nothing."""
        self._imported[name] = None

    def listen(self) -> None:
        if self._listens_in != os.getpid():
            orders, self._listens_in = link.orders(), os.getpid()
            threading.Thread(target=self._take, args=(orders,), name="vguard", daemon=True).start()

    def _take(self, orders: Iterator[dict[str, Any]]) -> None:
        with contextlib.suppress(OSError):
            for order in orders:
                if self._for_worker and not self._is_released:
                    self._for_worker.put(order)  # a worker imports on the thread that would have done so later
                else:
                    self._obey(order)

    def _obey(self, order: dict[str, Any]) -> None:
        if "list_imports" in order:
            # An import may take GPU memory. It is known not to only in a process that has never used a GPU.
            is_safe = not (self._has_device or _has_cuda_context())
            link.tell(answer=[name for name in list(self._imported) if is_safe and name in sys.modules])
        elif "import" in order:
            for name in order["import"]:
                with contextlib.suppress(Exception, SystemExit):  # vLLM will meet the same, if it needs the module
                    importlib.import_module(name)
            gc.collect()
            gc.freeze()  # or each of the start's collections would go through all that was imported
            link.tell(answer=_has_cuda_context())
        elif "release" in order:
            self._release()
            link.tell(answer=None)

    def _release(self) -> None:
        with self._binding:
            self._is_released = True
        try:
            while self._binds:
                self._binds.pop()()
        except OSError as error:
            print(f"OSError: {error}", file=sys.stderr, flush=True)
            os._exit(1)

    def put_off_binding(self, address: str | int) -> None:
        """vLLM binds its port or socket file first of all, and the start that serves still holds that."""
        bind = socket.socket.bind

        def bind_once_released(sock: socket.socket, place: Any) -> None:
            with self._binding:
                if not self._is_released and address == (place[1] if isinstance(place, tuple) else place):
                    return self._binds.append(functools.partial(bind, sock, place))
            return bind(sock, place)

        socket.socket.bind = bind_once_released  # type: ignore[method-assign, assignment]

    def before_device(self, config: Any) -> None:
        self._for_worker = self._for_worker or queue.SimpleQueue()
        try:
            self.listen()
            self._has_device = config.device_config.device_type != "cpu"
            link.tell(workers=config.parallel_config.world_size)
        except Exception as error:
            with contextlib.suppress(OSError):
                link.tell(installed={"park": f"{type(error).__name__}: {error}"})
        while not self._is_released:
            with contextlib.suppress(queue.Empty):  # the other thread was already carrying out the release
                self._obey(self._for_worker.get(timeout=1))


def _has_cuda_context() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def _worker_wrapper() -> Any:
    for name in _WORKER_MODULES:
        with contextlib.suppress(ModuleNotFoundError, AttributeError):
            return importlib.import_module(name).WorkerWrapperBase
    raise LookupError("this vLLM has no WorkerWrapperBase")


def install() -> None:
    wrapper, parking = _worker_wrapper(), _Parking()
    init_device = wrapper.init_device
    parking.listen()

    @functools.wraps(init_device)
    def init_device_once_released(self: Any, *args: Any, **kwargs: Any) -> Any:
        parking.before_device(getattr(self, "vllm_config", None))
        return init_device(self, *args, **kwargs)

    wrapper.init_device = init_device_once_released
    sys.meta_path.insert(0, parking)
    if link.SETUP["parks"] and link.SETUP["taken_address"] is not None:
        parking.put_off_binding(link.SETUP["taken_address"])
