"""The state folders as another process sees them: which instances there are, and how each is doing."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from vguard.core.documents import SCHEMA, Document, plain
from vguard.core.history import History
from vguard.core.status import Load, NextStart, PublicState, Quarantined
from vguard.store import codec, control, files, lock, paths


@dataclass(frozen=True)
class IncidentLine:
    id: str
    time: float
    cause: str
    action: str = ""
    outage_seconds: float | None = None


@dataclass(frozen=True)
class GpuLine:
    index: int
    name: str
    total: int | None = None
    used: int | None = None
    utilization: int | None = None
    temperature: int | None = None
    fault: str | None = None


@dataclass(frozen=True)
class ClaimedGpu:
    index: int
    uuid: str  # the same in every container, and different on every host and for each MIG instance


OtherClaims = Sequence[tuple[str, list[int]]]  # another instance's name, and the GPUs that both claim


@dataclass(frozen=True)
class WarningLine:
    kind: str  # a later vguard may have more kinds
    text: str
    since: float


@dataclass(frozen=True)
class StatusSummary:
    """The status document with its types checked."""

    name: str
    state: PublicState
    restarts: int
    degraded: dict[str, dict[str, Any]]
    reason: str = ""
    stage: str | None = None
    address: str | None = None
    pid: int | None = None
    vllm_pid: int | None = None
    vllm_version: str | None = None
    started_at: float | None = None
    serving_since: float | None = None
    exit_status: int | None = None
    restarts_by_cause: dict[str, int] = field(default_factory=dict)
    outage_seconds: float = 0.0
    fixes: dict[str, dict[str, Any]] = field(default_factory=dict)
    incidents: tuple[IncidentLine, ...] = ()
    gpus: tuple[GpuLine, ...] = ()
    claimed_gpus: tuple[ClaimedGpu, ...] = ()
    model: str | None = None
    load: Load | None = None
    warnings: tuple[WarningLine, ...] = ()
    next_start: NextStart | None = None
    hangs_unseen: str | None = None
    shield: dict[str, int] | None = None
    resumes: str | None = None
    resumes_reason: str | None = None
    isolating: int = 0
    quarantine: tuple[Quarantined, ...] = ()


@dataclass(frozen=True)
class Instance:
    folder: Path
    running: bool
    document: Document
    summary: StatusSummary

    @property
    def name(self) -> str:
        """What selects it on the command line."""
        return self.folder.name if "@" in self.folder.name else self.summary.name


def search_roots(environ: Mapping[str, str]) -> list[Path]:
    return list(dict.fromkeys([*paths.default_roots(environ), paths.SYSTEM_ROOT]))


def find(roots: Iterable[Path], name: str | None, environ: Mapping[str, str]) -> list[Instance]:
    """The instances called `name`, or all. A root that cannot be listed has none."""
    return [look(folder) for folder in _instance_folders(roots, name, environ).values()]


def other_claims(own: Path, claimed: Sequence[ClaimedGpu], environ: Mapping[str, str]) -> OtherClaims:
    """The running instances, beside the folder `own` or in the usual places, that claim some of the same GPUs."""
    folders = _instance_folders([own.parent, *search_roots(environ)], None, environ) if claimed else {}
    folders.pop(os.path.realpath(own), None)
    found = []
    for folder in folders.values():
        with contextlib.suppress(OSError, codec.UnreadableFile):
            document, current = _read_status(folder)
            other = _instance(folder, current, document)
            theirs = {gpu.uuid for gpu in other.summary.claimed_gpus if gpu.uuid}
            if other.running and (indexes := [gpu.index for gpu in claimed if gpu.uuid in theirs]):
                found.append((other.name, indexes))
    return found


def _instance_folders(roots: Iterable[Path], name: str | None, environ: Mapping[str, str]) -> dict[str, Path]:
    """By their real paths, since two roots may be one."""
    found: dict[str, Path] = {}
    for root in roots:
        if root == paths.temporary_root(environ) and not paths.is_private(root):
            continue
        for folder in _folders(root, name):
            if any(os.path.lexists(folder / part) for part in (paths.LOCK, paths.STATUS, paths.INCIDENTS)):
                found.setdefault(os.path.realpath(folder), folder)
    return found


def _folders(root: Path, name: str | None) -> list[Path]:
    if name is None:
        try:
            names = os.listdir(root)
        except OSError:
            return []
        # Where this host has a folder of its own, the usual one is another host's.
        mine = f"@{paths.file_name(paths.this_host())}"
        return [root / entry for entry in sorted(names) if entry + mine not in names]
    own = paths.host_folder(root, name)
    if os.path.isdir(own):
        return [own]
    if "@" in name and "/" not in name and os.path.isdir(root / name):  # another host's, as the listing shows it
        return [root / name]
    return [paths.shared_folder(root, name)]


def look(folder: Path) -> Instance:
    try:
        saved, current = _read_status(folder)
        trouble = ""
    except FileNotFoundError:
        saved, current, trouble = None, False, "it has written no status"
    except (OSError, codec.UnreadableFile) as error:
        saved, current, trouble = None, False, f"its status cannot be read ({files.describe(error)})"
    if saved and current:
        return _instance(folder, True, saved)
    if live := control.live_status(folder):  # it runs, but cannot write its status file
        with contextlib.suppress(codec.UnreadableFile):
            return _instance(folder, True, live)
    if saved is None:
        running = lock.is_held(folder)
        return _instance(folder, running, blank_document(folder.name, "starting" if running else "stopped", trouble))
    saved["degraded"] = {name: _masked(change) for name, change in saved["degraded"].items()}
    if saved["state"] in ("stopped", "failed"):
        return _instance(folder, False, saved)
    reason = f"vguard ended while {saved['state']} and did not say why: it was killed, or its host went down"
    saved.update(state="failed", reason=reason, stage=None, serving_since=None, vllm_pid=None, gpus=[])
    saved.update(load=None, warnings=[], next_start=None)
    return _instance(folder, False, saved)


def _masked(change: Document) -> Document:
    """An earlier vguard left some secrets in a JSON flag that it had changed."""
    from vguard.launch.secrets import Scrubber  # slow to import, and not needed for an instance that runs

    return cast(Document, Scrubber(None).value(change))


def blank_document(name: str, state: PublicState, reason: str) -> Document:
    return {"schema": SCHEMA, **plain(StatusSummary(name, state, 0, {}, reason)), "last_incident": None}


def _instance(folder: Path, running: bool, document: Document) -> Instance:
    return Instance(folder, running, document, codec.build(StatusSummary, document))


def _read_status(folder: Path) -> tuple[Document, bool]:
    """The status, and whether it is current: the vguard that wrote it keeps it locked while it is."""
    path = folder / paths.STATUS
    while True:
        descriptor = files.open_regular(path)
        try:
            document = codec.parse(files.read_open(descriptor))
            summary = codec.build(StatusSummary, document)
            held = files.is_locked(descriptor)
            if held is None:
                return document, os.path.exists(f"/proc/{summary.pid}")
            if held or files.is_at(descriptor, path):  # else its writer has just put a newer one in its place
                return document, held
        finally:
            os.close(descriptor)


def reset_history(folder: Path, reset: Callable[[History], History]) -> History:
    """For an instance that is not running. Returns the old history. Raises lock.LockHeld or OSError."""
    descriptor = lock.take(folder, record_holder=False)
    try:
        try:
            old = codec.build(History, codec.parse(files.read(folder / paths.HISTORY)))
        except (FileNotFoundError, codec.UnreadableFile):
            old = History()  # a start would ignore this file too
        else:
            files.write(folder / paths.HISTORY, codec.dump(plain(reset(old))))
        with contextlib.suppress(FileNotFoundError, codec.UnreadableFile):
            status = codec.parse(files.read(folder / paths.STATUS))
            files.write(folder / paths.STATUS, codec.dump(status | {"degraded": {}}), 0o644)
        return old
    finally:
        os.close(descriptor)
