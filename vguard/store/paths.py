"""Where state folders are, and what is in one."""

import hashlib
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path

SYSTEM_ROOT = Path("/var/lib/vguard")

LOCK = "lock"
STATUS = "status.json"
HISTORY = "history.json"
INCIDENTS = "incidents"
CONTROL = "control.sock"


def default_roots(environ: Mapping[str, str]) -> list[Path]:
    """In order of preference. The last is the private temporary folder."""
    candidates = [environ.get("STATE_DIRECTORY", "").partition(":")[0]]  # systemd may name several
    if os.path.isabs(state_home := environ.get("XDG_STATE_HOME", "")):
        candidates.append(os.path.join(state_home, "vguard"))
    elif os.path.isabs(home := environ.get("HOME", "")):
        candidates.append(os.path.join(home, ".local/state/vguard"))
    return [*(Path(os.path.abspath(path)) for path in candidates if path), temporary_root(environ)]


def temporary_root(environ: Mapping[str, str]) -> Path:
    parent = environ.get("TMPDIR", "")
    return Path(parent if os.path.isabs(parent) else "/tmp", f"vguard-{os.geteuid()}")


def is_private(folder: Path) -> bool:
    """Whether only this user can write to `folder`.

    Another user could create it under /tmp first, and the settings saved in it go onto vLLM's command line.
    """
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o022


def file_name(name: str) -> str:
    """`name` as one path component, different for different names."""
    if re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.:=+-]{0,99}", name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '_', name)[:80]}-{digest}"


def this_host() -> str:
    return os.uname().nodename


def shared_folder(root: Path, name: str) -> Path:
    return root / file_name(name)


def host_folder(root: Path, name: str) -> Path:
    """For an instance whose usual folder is locked from another host."""
    return root / f"{file_name(name)}@{file_name(this_host())}"
