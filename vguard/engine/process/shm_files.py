"""The files in /dev/shm that one start made, so that they can be removed once it is gone.

A file is ours only if it appeared after the start began and one of our processes was seen using it. Names prove
nothing: another vLLM on the node makes files with the same prefixes.
The keeper imports this, so it uses only the standard library.
"""

import contextlib
import os
from collections.abc import Iterable

from vguard.host.procfs import all_pids

FOLDER = "/dev/shm"
MAX_CHECKS = 3  # a new file that none of our processes has used after this many checks is somebody else's


def _last_change() -> tuple[int, int]:
    try:
        folder = os.stat(FOLDER)
    except OSError:
        return 0, 0
    return folder.st_mtime_ns, folder.st_size


def _listing() -> dict[int, str]:
    # By inode, because a semaphore is mapped under a temporary name that it no longer has.
    try:
        with os.scandir(FOLDER) as entries:
            return {entry.inode(): entry.name for entry in entries if entry.is_file(follow_symlinks=False)}
    except OSError:
        return {}


def _used_by(pid: int) -> set[int]:
    inodes = set()
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            inodes = {int(line.split()[4]) for line in maps if b" /dev/shm/" in line}
        for name in os.listdir(f"/proc/{pid}/fd"):
            try:
                if os.readlink(link := f"/proc/{pid}/fd/{name}").startswith(FOLDER + "/"):
                    inodes.add(os.stat(link).st_ino)
            except OSError:
                continue
    except OSError:
        pass
    return inodes


def _could_be_scratch(name: str) -> bool:
    # People keep weights and logs in /dev/shm too, and vLLM opens those.
    return name.startswith(("psm_", "sem.", "nccl-", "torch_", "cuda.shm.", "vllm", "VLLM", "plasma", "__KMP_"))


def unused_queues() -> set[str]:
    """This user's files of the kind that vLLM's message queues have, which no process in sight uses."""
    files = {inode: name for inode, name in _listing().items() if name.startswith("psm_")}
    unused = set()
    for inode in _unused(set(files), all_pids()):
        with contextlib.suppress(OSError):
            if os.stat(path := f"{FOLDER}/{files[inode]}").st_uid == os.geteuid():
                unused.add(path)
    return unused


def _unused(inodes: set[int], pids: Iterable[int]) -> set[int]:
    return inodes.difference(*map(_used_by, filter(_shares_our_folder, pids))) if inodes else inodes


def _shares_our_folder(pid: int) -> bool:
    """A container's own /dev/shm has the same inode numbers for other files."""
    try:
        return os.stat(f"/proc/{pid}/root{FOLDER}").st_dev == os.stat(FOLDER).st_dev
    except OSError:
        return True


class ShmFiles:
    def __init__(self, before: Iterable[int] | None = None) -> None:
        self.before = set(_listing() if before is None else before)
        self.ours: dict[int, str] = {}
        self.workers: set[int] = set()  # this start's, but children of an existing Ray cluster
        self._checks: dict[int, int] = {}
        self._noted = (0, 0)

    def has_news(self) -> bool:
        """Whether `note` could learn anything: a file has come or gone since, or one's owner is not known yet."""
        return _last_change() != self._noted or any(checks < MAX_CHECKS for checks in self._checks.values())

    def note(self, pids: list[int], *, thorough: bool = False) -> None:
        """Learn which new files these processes use. Cheap while the owner of every file is known."""
        self._noted = _last_change()
        files = {inode: name for inode, name in _listing().items() if _could_be_scratch(name)}
        self.ours = {inode: name for inode, name in self.ours.items() if files.get(inode) == name}
        unclaimed = files.keys() - self.before - self.ours.keys()
        self._checks = {inode: self._checks.get(inode, 0) + 1 for inode in unclaimed}
        if any(thorough or checks <= MAX_CHECKS for checks in self._checks.values()):
            for pid in (*pids, *self.workers):
                self.ours = self.ours | {inode: files[inode] for inode in unclaimed & _used_by(pid)}

    def adopt(self, inodes: set[int]) -> None:
        """In the keeper: add the files that vguard saw the tree use."""
        self.ours = self.ours | {inode: name for inode, name in _listing().items() if inode in inodes}

    def remove(self) -> None:
        """Remove our files, except those that another process still uses. Ray ends the workers a little later."""
        files = _listing()
        left = {inode for inode, name in self.ours.items() if files.get(inode) == name}
        for inode in _unused(left, all_pids() - self.workers):
            with contextlib.suppress(OSError):
                os.unlink(f"{FOLDER}/{files[inode]}")
