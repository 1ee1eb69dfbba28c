"""Which watchers run in which part of a start's life. The name completes "... failed, which does not stop vLLM"."""

from collections.abc import Callable, Coroutine
from typing import Any

from vguard.watchers.base import WatchContext
from vguard.watchers.canary import watch_output
from vguard.watchers.gpu import watch_gpus
from vguard.watchers.hang import watch_hangs
from vguard.watchers.leak import watch_host_memory
from vguard.watchers.load import watch_load
from vguard.watchers.lost_process import watch_processes, watch_starting_processes
from vguard.watchers.ranks import watch_rank
from vguard.watchers.restore import watch_restore
from vguard.watchers.start import watch_start
from vguard.watchers.survival import probe_after_alarms

Watcher = Callable[[WatchContext], Coroutine[Any, Any, None]]

ALWAYS: dict[str, Watcher] = {"watching the other ranks": watch_rank}
WHILE_STARTING: dict[str, Watcher] = {
    "watching the start": watch_start,
    "watching the start's processes": watch_starting_processes,
}
WHILE_SERVING: dict[str, Watcher] = {
    "watching for hangs": watch_hangs,
    "checking the output": watch_output,
    "checking the errors in the log": probe_after_alarms,
    "watching the engine's processes": watch_processes,
    "watching the GPUs": watch_gpus,
    "watching the load": watch_load,
    "watching the host's memory": watch_host_memory,
    "waiting for the restore": watch_restore,
}
