"""vLLM's plugin loader calls `register` in each of its processes.

A hook is a module with an `install()`. That checks the shape of what it wraps before it changes anything, and raises
if it does not fit. This package must work on Python 3.9, and may import only the standard library and vLLM's own.
"""

from __future__ import annotations

import contextlib
import importlib

from . import link

_registered = False


def register() -> None:
    global _registered
    if _registered or not link.SETUP:
        return
    _registered = True
    unfit = {name: _install(name) for name in link.SETUP["hooks"]}
    with contextlib.suppress(OSError):  # vguard then does without the hooks
        link.tell(installed=unfit)
    if link.SETUP["parks"] and unfit["park"]:
        link.wait_for_release()  # going on would take the GPUs of the start that serves


def _install(name: str) -> str | None:
    """Why the hook does not fit, if so."""
    try:
        importlib.import_module(f".{name}", __name__).install()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
