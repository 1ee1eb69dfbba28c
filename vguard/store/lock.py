"""One vguard for each instance. The kernel drops the lock when its holder dies, so none is ever stale."""

import contextlib
import fcntl
import os
import time
from dataclasses import dataclass
from pathlib import Path

from vguard.core.documents import plain
from vguard.store import codec, files, paths

_TRIES = 20
_PAUSE = 0.025


@dataclass(frozen=True)
class LockHolder:
    host: str
    pid: int


class LockHeld(Exception):
    def __init__(self, holder: LockHolder | None) -> None:
        super().__init__("another vguard holds it")
        self.holder = holder  # None if it could not write its name


def take(folder: Path, *, sign: bool = True) -> int:
    """The descriptor that holds the lock. Raises Held, or OSError where no lock can be had."""
    descriptor = _open(folder / paths.LOCK)
    try:
        _acquire(descriptor)
    except BaseException:
        os.close(descriptor)
        raise
    with contextlib.suppress(OSError):
        if sign:
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, codec.dump(plain(LockHolder(paths.this_host(), os.getpid()))), 0)
        elif os.geteuid() == 0:  # `sudo vguard reset` may have made the file, and its owner must be able to open it
            os.fchown(descriptor, folder.stat().st_uid, -1)
    return descriptor


def _open(path: Path) -> int:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        files.set_aside(path)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError:
        if not path.exists():
            raise
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)  # a read-only file can be locked too


def _acquire(descriptor: int) -> None:
    # `vguard reset` holds the lock for a moment, and a new holder needs a moment to write its name.
    for _ in range(_TRIES):
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            time.sleep(_PAUSE)
    try:
        holder = codec.build(LockHolder, codec.parse(files.read_open(descriptor)))
    except (OSError, codec.UnreadableFile):
        holder = None
    raise LockHeld(holder)


def is_held(folder: Path) -> bool:
    """False also for a user who may not look."""
    try:
        descriptor = files.open_regular(folder / paths.LOCK)
    except (OSError, codec.UnreadableFile):
        return False
    try:
        return bool(files.is_locked(descriptor))
    finally:
        os.close(descriptor)
