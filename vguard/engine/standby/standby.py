"""An interpreter of vLLM's environment that waits, with its imports done, to become the next start."""

import asyncio
import logging
import os
import signal
import socket
from dataclasses import dataclass
from functools import partial

from vguard.aio import in_thread
from vguard.core.launch import Launch
from vguard.core.text import duration
from vguard.engine.output.outlet import Outlets
from vguard.engine.output.pump import OutputPump
from vguard.engine.process.tree import ProcessTree
from vguard.engine.standby import standby_child
from vguard.engine.standby.standby_child import ORDERS, REPORTS, TOUCHED_GPU, BecomeVllm
from vguard.launch.command import is_python
from vguard.launch.edit import command_line, environment
from vguard.launch.install import Install
from vguard.run_child import child_command

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StandbyProcess:
    """Its output waits in the pump's pipes, and appears only if it becomes vLLM."""

    tree: ProcessTree
    pump: OutputPump
    link: socket.socket
    env: dict[str, str]
    packages: object


class Standby:
    def __init__(self, install: Install, outlets: Outlets) -> None:
        self._install, self._outlets = install, outlets
        self._waiting: StandbyProcess | None = None
        self._disabled = False
        self._lock = asyncio.Lock()

    async def prepare(self, launch: Launch) -> None:
        """Call once vLLM serves with `launch`. Returns when the interpreter is ready, taken or gone."""
        async with self._lock:
            if self._waiting or self._disabled:
                return
            entry = self._entry(launch)
            if entry is None:
                self._disabled = True
                log.warning("no standby: it needs vLLM's own `vllm serve` or `python -m`, with no wrapper around it")
                return
            process = self._waiting = await self._start(entry, environment(launch))
        loop = asyncio.get_running_loop()
        began = loop.time()
        while self._waiting is process and not process.tree.exited.done():
            await asyncio.sleep(0.1)
            if self._waiting is process and _imports_are_done(process.link):
                log.info(f"standby ready after {duration(loop.time() - began)}")
                return
        async with self._lock:
            if self._waiting is process:
                await self._discard_dead(process)

    def _entry(self, launch: Launch) -> list[str] | None:
        """The interpreter, and what it is to run."""
        program, python = launch.program, self._install.python
        if launch.opaque or python is None:
            return None
        if len(program) == 3 and is_python(program[0]) and program[1] == "-m":
            return [python, *program[1:]]
        script = self._install.executable
        return [python, script, "serve"] if script and program[1:] == ("serve",) else None

    async def _start(self, entry: list[str], env: dict[str, str]) -> StandbyProcess:
        packages = await in_thread(partial(_package_stamps, self._install))
        tree, pump = ProcessTree(), OutputPump(self._outlets)
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                command = child_command(entry[0], standby_child.__name__, str(theirs.fileno()), *entry[1:])
                await tree.start(command, env, pump.inlets, handed=[theirs.fileno()])
        except OSError:
            ours.close()
            pump.discard()
            raise
        finally:
            pump.close_inlets()
        return StandbyProcess(tree, pump, ours, env, packages)

    async def take(self, launch: Launch) -> StandbyProcess | None:
        """The waiting interpreter, already running `launch`; None if this start must be cold."""
        async with self._lock:
            process = self._waiting
            if process is None:
                return None
            if process.tree.exited.done():
                await self._discard_dead(process)
                return None
            env = environment(launch)
            try:
                if changed := sorted(name for name in {*env, *process.env} if env.get(name) != process.env.get(name)):
                    raise OSError(f"{', '.join(changed)} changed, and vLLM reads variables as it is imported")
                if await asyncio.wait_for(in_thread(partial(_package_stamps, self._install)), 2) != process.packages:
                    raise OSError("vLLM's environment has changed since the standby imported it")
                process.link.settimeout(1)
                process.link.sendall(ORDERS.encode(BecomeVllm(tuple(command_line(launch)[len(launch.program) :]))))
            except (OSError, asyncio.TimeoutError) as error:
                log.warning(f"starting cold: {str(error) or 'the packages could not be listed in time'}")
                await self._discard(process)
                return None
            self._waiting = None
            process.tree.send(signal.SIGCONT, everyone=True)  # whatever froze the last start may have frozen it too
            # Closing the socket now, with `ImportsDone` perhaps unread, would reset it before the order is read.
            process.tree.exited.add_done_callback(lambda _: process.link.close())
            log.info("starting from the standby")
            return process

    async def close(self) -> None:
        async with self._lock:
            self._disabled = True
            if self._waiting:
                await self._discard(self._waiting)

    async def _discard_dead(self, process: StandbyProcess) -> None:
        status = process.tree.exited.result()
        self._disabled = status == TOUCHED_GPU
        why = "vLLM's imports take GPU memory here" if self._disabled else f"it ended with status {status}"
        log.warning(f"no standby, so the next start is cold: {why}")
        await self._discard(process)

    async def _discard(self, process: StandbyProcess) -> None:
        self._waiting = None
        process.link.close()
        process.pump.discard()
        await process.tree.close()


def _imports_are_done(link: socket.socket) -> bool:
    try:
        return REPORTS.decode(link.recv(4096, socket.MSG_DONTWAIT)) is not None
    except OSError:
        return False


def _package_stamps(install: Install) -> object:
    """Changes when any package of the environment is installed, removed or replaced, or vLLM's own files are."""
    stamps = []
    for folder in filter(os.path.isdir, install.site_dirs):
        with os.scandir(folder) as entries:
            paths = [entry.path for entry in entries if entry.name.endswith((".dist-info", ".egg-info", ".pth"))]
        paths += filter(os.path.exists, (f"{folder}/vllm/{name}.py" for name in ("__init__", "_version")))
        stamps += [(path, os.stat(path).st_mtime_ns) for path in paths]
    return sorted(stamps)
