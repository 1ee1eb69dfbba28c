"""Loads vguard's hooks into one start of vLLM, and talks to them. `hooks/vguard_hooks/link.py` has the other end."""

import asyncio
import contextlib
import json
import os
import re
import secrets
import socket
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import vguard
from vguard.core.launch import Change, Launch
from vguard.host.peer import peer_user
from vguard.settings import Settings

PARK, RESUME = "park", "resume"
FOLDER = Path(vguard.__file__).with_name("hooks")
ANSWER_TIMEOUT = 5.0
_LONGEST_LINE = 2**22
_RELEASE = {"release": True}

Imports = Mapping[str, Sequence[str]]  # the modules of each kind of process


def hooks_for(settings: Settings, launch: Launch, *, shielded: bool) -> tuple[str, ...]:
    if settings.no_hooks or settings.mode != "act" or launch.opaque:
        return ()
    return (PARK, RESUME) if shielded else (PARK,) if settings.standby else ()


def loading_changes(launch: Launch) -> list[Change]:
    """What makes vLLM find the hooks."""
    why = "vLLM loads vguard's hooks, unless --no-hooks is given"
    path, allowed = launch.text("PYTHONPATH"), launch.text("VLLM_PLUGINS")
    changes = [Change("PYTHONPATH", path, os.pathsep.join(filter(None, (path, str(FOLDER)))), why)]
    if allowed is not None:
        changes.append(Change("VLLM_PLUGINS", allowed, ",".join(filter(None, (allowed, "vguard"))), why))
    return changes


@dataclass(eq=False)
class _HookedProcess:
    kind: str  # "worker", or else its name in `multiprocessing` without numbers
    writer: asyncio.StreamWriter
    awaited: "deque[asyncio.Future[Any]]" = field(default_factory=deque)  # it answers each order, in turn

    @property
    def is_worker(self) -> bool:
        return self.kind == "worker"

    def ask(self, order: dict[str, Any]) -> "asyncio.Future[Any]":
        """The answer is None if the process ends first."""
        self.awaited.append(asyncio.get_running_loop().create_future())
        self.writer.write(json.dumps(order).encode() + b"\n")
        return self.awaited[-1]

    def answered(self, answer: Any) -> None:
        if self.awaited and not (future := self.awaited.popleft()).done():
            future.set_result(answer)


class HookLink:
    def __init__(self, names: Sequence[str] = (), *, parks: bool = False) -> None:
        self.names, self.parks = tuple(names), parks
        self.resume_key = secrets.token_hex(16)  # only the shield gets it, so no client can ask for a resume
        self._installed: dict[str, str | None] = {}  # why each does not fit
        self._processes: list[_HookedProcess] = []
        self._workers: int | None = None  # how many there will be
        self._is_released = False
        self._server: asyncio.Server | None = None

    async def open(self, launch: Launch, taken_address: str | int | None = None) -> Launch:
        """`launch` with the hooks. A parked start binds `taken_address`, a port or a socket file, once released."""
        if not self.names:
            return launch
        name = f"vguard-hooks/{secrets.token_hex(16)}"
        self._server = await asyncio.start_unix_server(self._follow, "\0" + name, limit=_LONGEST_LINE)
        setup = {"socket": name, "hooks": self.names, "parks": self.parks, "taken_address": taken_address}
        setup["resume_key"] = self.resume_key
        return launch.with_changes([*loading_changes(launch), Change("VGUARD_HOOKS", None, json.dumps(setup), "")])

    def close(self) -> None:
        if self._server:
            self._server.close()
        for process in self._processes:
            process.writer.close()

    def unfit(self, name: str) -> str | None:
        """What a process of vLLM has said against this hook."""
        why = self._installed.get(name)
        return f"vguard's {name} hook does not fit this vLLM ({why})" if why else None

    def why_not(self, name: str) -> str | None:
        """Of a start that has come up: None if this hook is in force."""
        if name not in self.names:
            return "hooks are off"
        if name not in self._installed:
            return "vLLM did not load vguard's hooks"
        if name == PARK and self._workers is None and not self.unfit(name):
            return "vLLM's workers did not pass vguard's park hook"
        return self.unfit(name)

    @property
    def process_count(self) -> int:
        return len(self._processes)

    @property
    def is_parked(self) -> bool:
        return sum(process.is_worker for process in self._processes) == self._workers

    async def list_imports(self) -> Imports:
        """What the processes have imported since they loaded the hooks, as far as they answer in time."""
        kinds = {process.kind: process for process in reversed(self._processes)}
        asked = {kind: process.ask({"list_imports": True}) for kind, process in kinds.items()}
        if asked:
            await asyncio.wait(asked.values(), timeout=ANSWER_TIMEOUT)
        return {kind: answer.result() or () for kind, answer in asked.items() if answer.done()}

    async def import_ahead(self, imports: Imports) -> bool:
        """Of a parked start. Returns whether one of its processes has a CUDA context afterwards."""
        asked = [process.ask({"import": imports.get(process.kind, ())}) for process in self._processes]
        return any(await asyncio.gather(*asked))

    async def release(self) -> None:
        """The workers go last, so that the API server has bound its address before it has an engine."""
        self._is_released = True
        for are_workers in (False, True):
            await asyncio.gather(*(each.ask(_RELEASE) for each in self._processes if each.is_worker == are_workers))

    async def _follow(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection: socket.socket = writer.get_extra_info("socket")
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError, KeyError):
            if peer_user(connection) != os.geteuid():  # the socket has no file, so anybody can reach it
                return
            process = _HookedProcess(re.sub(r"\d+", "", json.loads(await reader.readline())["name"]), writer)
            self._processes.append(process)
            try:
                if self._is_released:
                    process.ask(_RELEASE)
                while line := await reader.readline():
                    self._note(process, json.loads(line))
            finally:
                self._processes.remove(process)
                while process.awaited:
                    process.answered(None)

    def _note(self, process: _HookedProcess, report: dict[str, Any]) -> None:
        for name, why in report.get("installed", {}).items():
            self._installed[name] = self._installed.get(name) or why
        if "workers" in report:
            process.kind, self._workers = "worker", report["workers"]
        if "answer" in report:
            process.answered(report["answer"])
