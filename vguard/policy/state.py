"""Where the supervisor stands, and the fixed facts that it decides by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from vguard.core.failure import Cause
from vguard.core.history import History
from vguard.core.launch import Launch
from vguard.core.status import PublicState
from vguard.settings import Settings


class RunState(Enum):
    WAITING = "waiting"  # for the back-off to pass, and then for obstacles to clear
    STARTING = "starting"
    SERVING = "serving"
    CLEARING = "clearing"  # a dead or stuck start is examined and removed
    STOPPING = "stopping"  # a start is shut down on request, for good or for a restart
    ENDED = "ended"


@dataclass(frozen=True)
class RunConfig:
    settings: Settings
    base: Launch  # the user's launch, with preflight's fixes
    address: str | None = None  # None if it cannot be probed

    @property
    def observes(self) -> bool:
        return self.settings.mode == "observe"


@dataclass(frozen=True)
class ObstacleWait:
    text: str = ""  # as last said
    said: float = -math.inf
    # When each kind of obstacle was first met. It is kept, so that two which take turns cannot wait for ever.
    since: Mapping[Cause, float] = field(default_factory=dict)


@dataclass(frozen=True)
class SpentRestart:
    """A restart that was spent, in case its incident turns out to be the fault of one request."""

    incident_id: str
    planned_at: float


@dataclass(frozen=True)
class MachineState:
    """Times are monotonic seconds."""

    history: History = field(default_factory=History)
    step: RunState = RunState.WAITING
    since: float = 0.0  # when this step began
    due: float | None = 0.0  # when the step next acts by itself
    reason: str = "starting vLLM"
    starts: int = 0
    spent: int = 0  # restarts that count against the budget
    streak: int = 0  # failures since the last stable period, for the back-off
    wait: ObstacleWait = field(default_factory=ObstacleWait)
    refunds: tuple[SpentRestart, ...] = ()
    was_reset: bool = False  # this start still has remedies that the history has dropped
    diagnosing: bool = False
    down: bool = False  # observe mode: the engine is dead, and left alone
    escalation: int = 0  # of a stop: 0 the top process was signalled, 1 all were, 2 all were killed
    outcome: int | None = None  # the exit status, once the end is decided

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    @property
    def public(self) -> PublicState:
        if self.step is RunState.ENDED:
            return "failed" if self.outcome else "stopped"
        if self.outcome is not None:
            return "stopping"
        if self.step is RunState.SERVING:
            return "failed" if self.down else "serving"
        first = self.starts == (self.step is RunState.STARTING) and self.step in (RunState.WAITING, RunState.STARTING)
        return "starting" if first else "restarting"
