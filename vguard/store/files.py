"""Reading, replacing and locking one file, in a folder that may be in any condition."""

import contextlib
import fcntl
import os
import stat
from pathlib import Path

from vguard.store.codec import UnreadableFile

_LARGEST = 4 * 2**20
_DRAFT = ".draft-"


def describe(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else str(error)


def open_regular(path: Path, flags: int = os.O_RDONLY) -> int:
    """Opens only a regular file: a symbolic link is not followed, and a named pipe does not block."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise UnreadableFile("is not a regular file")
    return descriptor


def read_open(descriptor: int) -> bytes:
    with open(descriptor, "rb", closefd=False) as file:
        data = file.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise UnreadableFile("is too large")
    return data


def read(path: Path) -> bytes:
    descriptor = open_regular(path)
    try:
        return read_open(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Replace `path` whole or not at all, even across a power cut."""
    os.close(_replace(path, data, mode, held=False))
    with contextlib.suppress(OSError):  # some file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_and_hold(path: Path, data: bytes, mode: int) -> int:
    """Replace `path` with a file that stays locked until the returned descriptor is closed.

    It is not synced to disk, since its content matters only while the writer runs.
    """
    return _replace(path, data, mode, held=True)


def _replace(path: Path, data: bytes, mode: int, *, held: bool) -> int:
    # A str, because Path interns its parts: a new name at each write would make Python keep resizing that table.
    draft = os.path.join(path.parent, f"{_DRAFT}{os.urandom(6).hex()}")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        if held:
            with contextlib.suppress(OSError):  # no locks here: readers fall back on the process id
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        else:
            os.fsync(descriptor)
        with contextlib.suppress(OSError):  # some mounts have no modes or owners
            os.fchmod(descriptor, mode)
            _keep_owner(descriptor, path)
        if path.is_dir() and not path.is_symlink():
            set_aside(path)
        os.replace(draft, path)
    except BaseException:
        os.close(descriptor)
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
    return descriptor


def _keep_owner(descriptor: int, path: Path) -> None:
    """`sudo vguard reset` must leave files that the service's own user can read."""
    if os.geteuid() == 0:
        old = path.lstat()
        os.fchown(descriptor, old.st_uid, old.st_gid)


def set_aside(path: Path) -> Path:
    """Move what vguard cannot use out of its way, for a person to look at."""
    aside = path.with_name(f"{path.name}.unreadable")
    os.replace(path, aside)
    return aside


def remove_drafts(folder: Path) -> None:
    """Removes the half-written files of a killed vguard. Only the holder of the instance's lock may call this."""
    with contextlib.suppress(OSError):
        for draft in folder.glob(f"{_DRAFT}*"):
            draft.unlink()


def is_locked(descriptor: int) -> bool | None:
    """Whether somebody holds the file; None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    return False


def is_at(descriptor: int, path: Path) -> bool:
    """Whether the open file is still the one that `path` names."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except OSError:
        return False
