"""One vguard for each instance. The kernel drops the lock when its holder dies, so none is ever stale."""

import contextlib
import fcntl
import os
from dataclasses import dataclass
from pathlib import Path

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from vguard.core.documents import plain
from vguard.store import codec, files, paths


@dataclass(frozen=True)
class LockHolder:
    host: str
    pid: int


class LockHeld(Exception):
    def __init__(self, holder: LockHolder | None) -> None:
        super().__init__("another vguard holds it")
        self.holder = holder  # None if the holder could not write its host and PID


def take(folder: Path, *, record_holder: bool = True) -> int:
    """The descriptor that holds the lock. Raises LockHeld, or OSError if the file cannot be opened or locked."""
    descriptor = _open(folder / paths.LOCK)
    try:
        _acquire(descriptor)
    except BlockingIOError:
        holder = _holder(descriptor)
        os.close(descriptor)
        raise LockHeld(holder) from None
    except BaseException:
        os.close(descriptor)
        raise
    with contextlib.suppress(OSError):
        if record_holder:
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
    """Tries for half a second: `vguard reset` holds the lock briefly, and a new holder needs time to write its PID."""
    busy = retry_if_exception_type(BlockingIOError)
    retrying = Retrying(retry=busy, stop=stop_after_delay(0.5), wait=wait_fixed(0.025), reraise=True)
    retrying(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _holder(descriptor: int) -> LockHolder | None:
    try:
        return codec.build(LockHolder, codec.parse(files.read_open(descriptor)))
    except (OSError, codec.UnreadableFile):
        return None


def is_held(folder: Path) -> bool:
    """Also False if this user may not open the lock file."""
    try:
        descriptor = files.open_regular(folder / paths.LOCK)
    except (OSError, codec.UnreadableFile):
        return False
    try:
        return bool(files.is_locked(descriptor))
    finally:
        os.close(descriptor)
