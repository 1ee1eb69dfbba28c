"""An interpreter of vLLM's environment that waits, with its imports done, to become the next start."""

import asyncio
import json
import logging
import os
import signal
import socket
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from vguard.aio import in_thread
from vguard.core.launch import Launch
from vguard.core.text import duration
from vguard.engine.output.outlet import Outlets
from vguard.engine.output.pump import OutputPump
from vguard.engine.process.tree import ProcessTree
from vguard.launch.command import is_python
from vguard.launch.edit import command_line, environment
from vguard.launch.install import Install

log = logging.getLogger(__name__)

CHILD = Path(__file__).with_name("standby_child.py")
TOUCHED_GPU = 3  # the child's exit status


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
        self._spare: StandbyProcess | None = None
        self._unfit = False
        self._turn = asyncio.Lock()

    async def prepare(self, launch: Launch) -> None:
        """Once vLLM serves with `launch`. Returns when the interpreter is ready, taken or gone."""
        async with self._turn:
            if self._spare or self._unfit:
                return
            entry = self._entry(launch)
            if entry is None:
                self._unfit = True
                log.warning("no standby: it needs vLLM's own `vllm serve` or `python -m`, with no wrapper around it")
                return
            spare = self._spare = await self._start(entry, environment(launch))
        loop = asyncio.get_running_loop()
        began = loop.time()
        while self._spare is spare and not spare.tree.exited.done():
            await asyncio.sleep(0.1)
            if self._spare is spare and _has_spoken(spare.link):
                log.info(f"standby ready after {duration(loop.time() - began)}")
                return
        async with self._turn:
            if self._spare is spare:
                await self._discard_dead(spare)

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
        packages = await in_thread(partial(_packages, self._install))
        ours, theirs = socket.socketpair()
        tree, pump = ProcessTree(), OutputPump(self._outlets)
        try:
            with theirs:
                command = [entry[0], str(CHILD), str(theirs.fileno()), *entry[1:]]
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
        async with self._turn:
            spare = self._spare
            if spare is None:
                return None
            if spare.tree.exited.done():
                await self._discard_dead(spare)
                return None
            env = environment(launch)
            try:
                if changed := sorted(name for name in {*env, *spare.env} if env.get(name) != spare.env.get(name)):
                    raise OSError(f"{', '.join(changed)} changed, and vLLM reads variables as it is imported")
                if await asyncio.wait_for(in_thread(partial(_packages, self._install)), 2) != spare.packages:
                    raise OSError("vLLM's environment has changed since the standby imported it")
                spare.link.settimeout(1)
                spare.link.sendall(json.dumps(command_line(launch)[len(launch.program) :]).encode() + b"\n")
            except (OSError, asyncio.TimeoutError) as error:
                log.warning(f"starting cold: {str(error) or 'the packages could not be listed in time'}")
                await self._discard(spare)
                return None
            self._spare = None
            spare.tree.send(signal.SIGCONT, everyone=True)  # whatever froze the last start may have frozen it too
            # Closed with its one byte unread, the socket would reset the other end.
            spare.tree.exited.add_done_callback(lambda _: spare.link.close())
            log.info("starting from the standby")
            return spare

    async def close(self) -> None:
        async with self._turn:
            self._unfit = True
            if self._spare:
                await self._discard(self._spare)

    async def _discard_dead(self, spare: StandbyProcess) -> None:
        status = spare.tree.exited.result()
        self._unfit = status == TOUCHED_GPU
        why = "vLLM's imports take GPU memory here" if self._unfit else f"it ended with status {status}"
        log.warning(f"no standby, so the next start is cold: {why}")
        await self._discard(spare)

    async def _discard(self, spare: StandbyProcess) -> None:
        self._spare = None
        spare.link.close()
        spare.pump.discard()
        await spare.tree.close()


def _has_spoken(link: socket.socket) -> bool:
    try:
        return bool(link.recv(1, socket.MSG_DONTWAIT))
    except OSError:
        return False


def _packages(install: Install) -> object:
    """Changes when any package of the environment is installed, removed or replaced, or vLLM's own files are."""
    stamps = []
    for folder in filter(os.path.isdir, install.site_dirs):
        with os.scandir(folder) as entries:
            paths = [entry.path for entry in entries if entry.name.endswith((".dist-info", ".egg-info", ".pth"))]
        paths += filter(os.path.exists, (f"{folder}/vllm/{name}.py" for name in ("__init__", "_version")))
        stamps += [(path, os.stat(path).st_mtime_ns) for path in paths]
    return sorted(stamps)
