"""`vguard reload` as a unit's `ExecReload=`, for which systemd reads the environment file anew."""

from collections.abc import Mapping

import psutil

# systemd sets these for one of a service's commands only, or for each anew.
_SET_BY_SYSTEMD = ("MAINPID", "NOTIFY_SOCKET", "WATCHDOG_", "SYSTEMD_", "JOURNAL_STREAM", "LISTEN_", "MEMORY_PRESSURE_")
_NOT_FROM_THE_UNIT = (*_SET_BY_SYSTEMD, "LC_CTYPE")  # Python sets this one
_ARGUMENTS = "SERVE_ARGS"  # of the shipped unit; they arrive as the command's words


def units_vguard(environ: Mapping[str, str]) -> int | None:
    """The service's main process, if systemd runs this command for it."""
    pid = environ.get("MAINPID", "")
    return int(pid) if pid.isdecimal() else None


def edited_variables(environ: Mapping[str, str], pid: int) -> list[str]:
    """The names of those that were set, changed or removed since that process started."""
    try:
        former = psutil.Process(pid).environ()
    except (psutil.Error, OSError, OverflowError):
        return []
    names = {name for name in (*former, *environ) if name != _ARGUMENTS and not name.startswith(_NOT_FROM_THE_UNIT)}
    return sorted(name for name in names if former.get(name) != environ.get(name))
