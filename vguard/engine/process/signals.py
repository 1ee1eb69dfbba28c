"""vguard's own signals. Light to import, so that their handlers are set before the rest of vguard is loaded."""

import os
import signal

from vguard.core import exits

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


def stop_signals() -> list[signal.Signals]:
    """Under nohup SIGHUP is ignored, and stays so."""
    return [number for number in STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]


def take_signals() -> None:
    # Until the loop takes over there is nothing to shut down. As PID 1, a signal without a handler would be lost.
    for number in stop_signals():
        signal.signal(number, lambda *_: os._exit(exits.OK))
    # An old vLLM signals its parent. A handler, unlike SIG_IGN, is not passed on to children.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # inherited as ignored, it would hide every exit status
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # inherited as blocked, a stop would never arrive
