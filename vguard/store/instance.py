"""The state folder as the supervisor uses it. Nothing that goes wrong here may stop vLLM from serving."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path

from vguard.core import exits
from vguard.core.documents import Document, plain, status_document
from vguard.core.history import History
from vguard.core.status import Incident, Status
from vguard.core.text import printable
from vguard.store import codec, files, incidents, lock, paths

log = logging.getLogger(__name__)


class InstanceStore:
    """Every call may block. One thread at a time may call; `folder` and `document` may be read from any."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.document: Document | None = None  # the latest status, whether or not it could be written
        self._name = name
        self._warned: set[str] = set()
        self._trusted = True  # False if another user could have written the folder, so it is neither read nor written
        self._lock: int | None = None
        self._status: int | None = None  # held locked, which is how readers know that it is current
        self._unsaved_history: History | None = None
        self._unsaved_incidents: dict[str, Incident] = {}

    @classmethod
    def open(cls, state_dir: Path | None, name: str, environ: Mapping[str, str]) -> "InstanceStore":
        """Raises Refusal if another vguard on this host has the instance."""
        root, trusted = (Path(os.path.abspath(state_dir)), True) if state_dir else _choose_root(environ, name)
        own = paths.host_folder(root, name)
        store = cls(own if os.path.isdir(own) else paths.shared_folder(root, name), name)
        store._trusted = trusted
        try:
            try:
                store._claim()
            except lock.LockHeld as held:
                if store.folder == own or held.holder is None or held.holder.host == paths.this_host():
                    raise
                log.warning(f"{store.folder} is in use on {held.holder.host}; this host's state goes to {own}")
                store.folder = own
                store._claim()
        except lock.LockHeld as held:
            who = f"another vguard (pid {held.holder.pid})" if held.holder else "another vguard"
            message = f"{who} already runs the instance {name} ({store.folder}); stop it, or give this one a --name"
            raise exits.Refusal(printable(message), exits.TRY_LATER) from None
        except OSError as error:
            store._cannot_write(error)
        return store

    def load_history(self) -> History | None:
        if not self._trusted:
            return None
        path = self.folder / paths.HISTORY
        try:
            return codec.build(History, codec.parse(files.read(path)))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self._warn_once("history", f"cannot read {path} ({files.describe(error)}); starting without saved remedies")
        except codec.UnreadableFile as error:
            kept = ""
            with contextlib.suppress(OSError):
                kept = f" (kept as {files.set_aside(path).name})"
            self._warn_once("history", f"{path} {error}{kept}; starting without saved remedies")
        return None

    def save_history(self, history: History) -> None:
        self._unsaved_history = history
        self._flush()

    def save_incident(self, incident: Incident) -> None:
        self._unsaved_incidents[incident.id] = incident
        while len(self._unsaved_incidents) > incidents.KEPT:
            del self._unsaved_incidents[next(iter(self._unsaved_incidents))]
        self._flush()

    def recent_incidents(self, count: int) -> list[Incident]:
        """Oldest first."""

        def skipped(path: Path, why: str) -> None:
            self._warn_once("incidents", f"cannot read {path} ({why}); skipped")

        found = dict(self._unsaved_incidents)
        try:
            for incident in incidents.load(self.folder, count, skipped) if self._trusted else ():
                found.setdefault(incident.id, incident)
        except OSError as error:
            skipped(self.folder / paths.INCIDENTS, files.describe(error))
        return [found[key] for key in sorted(found)][max(0, len(found) - count) :]

    def save_status(self, status: Status) -> None:
        """Cheap when nothing has changed, so it may be called every second."""
        path = self.folder / paths.STATUS
        document = status_document(status)
        if document != self.document or self._status is None or not files.is_at(self._status, path):
            self.document = document
            previous, self._status = self._status, None
            try:
                self._prepare()
                self._status = files.write_and_hold(path, codec.dump(document), 0o644)
            except (OSError, lock.LockHeld) as error:
                self._cannot_write(error)
            _close(previous)  # also after a failure: an old status must not pass for the current one
        self._flush()

    def close(self) -> None:
        self._flush()
        _close(self._status)
        _close(self._lock)
        self._status = self._lock = None

    def _flush(self) -> None:
        """What could not be written is kept, and tried again at each later call."""
        try:
            if self._unsaved_history is not None:
                self._prepare()
                files.write(self.folder / paths.HISTORY, codec.dump(plain(self._unsaved_history)))
                self._unsaved_history = None
            for key in list(self._unsaved_incidents):
                self._prepare()
                incidents.save(self.folder, self._unsaved_incidents[key])
                del self._unsaved_incidents[key]
        except (OSError, lock.LockHeld) as error:
            self._cannot_write(error)

    def _prepare(self) -> None:
        """Makes the folder again if it was removed, or could not be made before."""
        if self._lock is None or not files.is_at(self._lock, self.folder / paths.LOCK):
            _close(self._lock)
            self._lock = None
            self._claim()

    def _claim(self) -> None:
        if not self._trusted:
            raise OSError("it is not private to this user")
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            files.set_aside(self.folder)
        _make_public(self.folder)
        try:
            self._lock = lock.take(self.folder)
        except OSError as error:
            if not os.access(self.folder / paths.LOCK, os.W_OK):
                raise
            self._warn_once(
                "lock", f"cannot lock {self.folder} ({files.describe(error)}); a second vguard is not refused"
            )
            self._lock = os.open(self.folder / paths.LOCK, os.O_RDONLY)
            return
        files.remove_drafts(self.folder)
        files.remove_drafts(self.folder / paths.INCIDENTS)

    def _cannot_write(self, error: Exception) -> None:
        self._warn_once(
            "write",
            f"cannot write to the state folder {self.folder} ({files.describe(error)}); vLLM is not affected, but "
            "remedies and incidents are lost when vguard exits. Repair the folder, or name another with --state-dir",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            log.warning(message)


def _choose_root(environ: Mapping[str, str], name: str) -> tuple[Path, bool]:
    """The first default root that can be written, and whether its contents can be trusted."""
    *preferred, temporary = paths.default_roots(environ)
    for root in preferred:
        with contextlib.suppress(OSError):
            root.mkdir(mode=0o755, parents=True, exist_ok=True)
        # An instance that is already there keeps its history and its lock, even if it can write no more.
        if os.access(root, os.W_OK | os.X_OK) or os.access(paths.shared_folder(root, name) / paths.LOCK, os.R_OK):
            return root, True
    with contextlib.suppress(OSError):
        temporary.mkdir(mode=0o700)
    if not paths.is_private(temporary):
        return temporary, not os.path.lexists(temporary) and not os.access(temporary.parent, os.W_OK)
    if preferred:
        log.warning(f"cannot write to {preferred[0]}; the state goes to {temporary}")
    return temporary, True


def _make_public(folder: Path) -> None:
    """Other users may read the status, whatever the umask. Each other file has a mode of its own."""
    if not folder.is_dir():
        folder.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        folder.mkdir(mode=0o755, exist_ok=True)
        with contextlib.suppress(OSError):
            folder.chmod(0o755)


def _close(descriptor: int | None) -> None:
    if descriptor is not None:
        with contextlib.suppress(OSError):  # NFS reports a failed write here
            os.close(descriptor)
