"""One running vLLM."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import psutil

from vguard.aio import in_thread
from vguard.core.launch import Launch
from vguard.core.text import size
from vguard.engine.hooks import HookLink
from vguard.engine.output.live_log import LiveLog
from vguard.engine.output.outlet import Outlets
from vguard.engine.output.pump import OutputPump
from vguard.engine.process.tree import ProcessTree
from vguard.launch.edit import command_line, environment
from vguard.launch.endpoint import endpoint
from vguard.releases.long_work import has_weight_routes, logged_calls

if TYPE_CHECKING:
    import httpx

log = logging.getLogger(__name__)

QUIET = 0.05  # without output for this long, a dying vLLM has said all that it will
LONGEST_LAST_WORDS = 1.0
LONGEST_DRAIN = 2.0  # a process outside the tree may hold the pipes
FILES_TIMEOUT = 5.0


class Engine:
    def __init__(self, launch: Launch, tree: ProcessTree, pump: OutputPump, hooks: HookLink | None = None) -> None:
        self.launch = launch
        self.hooks = hooks or HookLink()
        self.endpoint = endpoint(launch)
        self.has_served = False
        self.tree = tree
        self.log = LiveLog(logged_calls(launch), has_weight_routes(launch))
        self._pump = pump
        self._processes: dict[tuple[int, int], psutil.Process] = {}
        self._file_work: asyncio.Task[None] | None = None
        pump.start(self.log)

    @classmethod
    async def start(
        cls,
        launch: Launch,
        outlets: Outlets,
        hooks: HookLink | None = None,
        *,
        taken_address: str | int | None = None,
        holds_output: bool = False,
    ) -> "Engine":
        """Raises OSError if the command cannot be run, and RuntimeError if the host has no room for a thread."""
        tree, pump = ProcessTree(), OutputPump(outlets, holds=holds_output)
        hooks = hooks or HookLink()
        try:
            hooked = await hooks.open(launch, taken_address)
            await tree.start(command_line(hooked), environment(hooked), pump.inlets)
        except OSError:
            hooks.close()
            pump.discard()
            raise
        finally:
            pump.close_inlets()
        return cls(launch, tree, pump, hooks)

    @property
    def pid(self) -> int:
        return self.tree.pid

    def release_output(self) -> None:
        if dropped := self._pump.release():
            log.warning(f"{size(dropped)} of what this vLLM wrote while it waited was not kept")

    @property
    def ended(self) -> list[tuple[int, int]]:
        return list(self.tree.ended)

    @cached_property
    def clients(self) -> "dict[int, httpx.AsyncClient]":
        """One for each of its HTTP servers, by port."""
        from vguard.engine.probes.health import client_for  # loading httpx would delay the launch by 0.1 s

        first = self.endpoint.port
        ports = range(first, first + self.endpoint.port_count)
        return {port: client_for(replace(self.endpoint, port=port)) for port in ports}

    @property
    def client(self) -> "httpx.AsyncClient":
        return self.clients[self.endpoint.port]

    def processes(self) -> list[psutil.Process]:
        """The living processes, the top one first."""
        known, self._processes = self._processes, {}
        for entry in self.tree.members():
            if not entry.zombie:
                key = (entry.pid, entry.born)
                with contextlib.suppress(psutil.Error):
                    self._processes[key] = known.get(key) or psutil.Process(entry.pid)
        return sorted(self._processes.values(), key=lambda process: process.pid != self.pid)

    async def holds_socket(self) -> bool:
        """Whether one of our processes listens where vLLM should. True as well if they cannot be looked into."""
        processes = self.processes()
        return await in_thread(lambda: any(map(self._listens, processes)))

    def _listens(self, process: psutil.Process) -> bool:
        uds = self.endpoint.uds
        # psutil renamed this in 6.0.
        connections = getattr(process, "net_connections", None) or process.connections
        try:
            if uds:
                return any(str(connection.laddr) == uds for connection in connections("unix"))
            return any(
                connection.status == psutil.CONN_LISTEN and connection.laddr[1] == self.endpoint.port
                for connection in connections("tcp")
            )
        except psutil.AccessDenied:
            return True
        except psutil.Error:
            return False

    async def note_files(self, *, thorough: bool = False) -> list[int]:
        """Learn which files in /dev/shm are ours while their users can still be asked. Returns who was asked."""
        pids = [entry.pid for entry in self.tree.members(thorough=thorough)]
        await self._work_on_files(lambda: self.tree.shm.note(pids, thorough=thorough))
        self.tree.share_files()
        return pids

    async def _work_on_files(self, call: Callable[[], object]) -> None:
        """Reading the maps of a process that is stuck in a driver never returns, and must not hold up a restart."""

        async def work() -> None:
            with contextlib.suppress(Exception):  # at worst, a file stays behind
                await in_thread(call)

        if earlier := self._file_work:
            await asyncio.wait([earlier], timeout=FILES_TIMEOUT)
            if not earlier.done():
                return
        self._file_work = asyncio.create_task(work())
        await asyncio.wait([self._file_work], timeout=FILES_TIMEOUT)

    async def wait_for_last_output(self) -> None:
        """Give a traceback a moment to arrive."""
        deadline = time.monotonic() + LONGEST_LAST_WORDS
        while time.monotonic() < min(deadline, self.log.last_output + QUIET):
            await asyncio.sleep(QUIET / 5)

    async def wait_until_gone(self, timeout: float, *, kill: bool = False) -> str | None:
        """None once the whole tree is gone; else what remains."""
        began = time.monotonic()
        while members := self.tree.members():
            waited = time.monotonic() - began
            if waited > timeout:
                return ", ".join(f"process {entry.pid} ({entry.name})" for entry in members)
            if kill:
                self.tree.send(signal.SIGKILL, everyone=True)  # again each time: one may have forked meanwhile
            await asyncio.sleep(0.01 if waited < 1 else 0.1)
        return None

    async def drain(self) -> None:
        self._pump.drain()
        deadline = time.monotonic() + LONGEST_DRAIN
        while not self._pump.is_done and time.monotonic() < deadline:
            await asyncio.sleep(0.005)

    async def close(self, *, spare: bool = False) -> None:
        """Remove what the tree left behind; with `spare`, leave it and its processes as they are."""
        await self.tree.close(spare=spare)
        self.hooks.close()
        for client in self.__dict__.get("clients", {}).values():
            await client.aclose()
        if not spare:
            await self._work_on_files(self.tree.shm.remove)
