"""What a watcher is given: one running engine to look at, and a way to say what it saw."""

from collections.abc import Callable
from dataclasses import dataclass

from vguard.core.failure import Hang
from vguard.engine.engine import Engine
from vguard.host.gpu.monitor import GpuMonitor
from vguard.settings import Settings


@dataclass
class Observations:
    """Watchers write here, and the loop reads it for the status and for the diagnosis."""

    stage: str | None = None
    stage_since: float | None = None  # epoch
    progressed_at: float | None = None  # epoch: the last sign of life of the start
    hangs_unseen: str | None = None
    awaits: str | None = None  # the rank that a follower has yet to reach
    idle_since: float | None = None  # on `WatchContext.clock`; None unless the engine is known to have no work


@dataclass(frozen=True)
class WatchContext:
    engine: Engine
    settings: Settings
    gpus: GpuMonitor
    seen: Observations
    clock: Callable[[], float]  # monotonic seconds; stands still while vguard is stopped or its output is blocked
    stuck: Callable[[Hang], None]  # the engine hangs. In observe mode nothing is killed, and the watcher lives on
    # The engine is gone though the top process lives: the reason in one line, and whether another rank went first.
    dead: Callable[[str, bool], None]
