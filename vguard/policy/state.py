"""Where the supervisor stands, and the fixed facts that it decides by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from vguard.core.facts import Facts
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


class StopStage(Enum):
    TOP_SIGNALLED = "the top process was signalled"
    ALL_SIGNALLED = "every process was signalled"
    KILLED = "every process was killed"


@dataclass(frozen=True)
class RunConfig:
    """What stays the same for the whole run of vguard."""

    settings: Settings
    base: Launch  # the user's launch, with preflight's fixes
    address: str | None = None  # None if it cannot be probed
    facts: Facts = field(default_factory=Facts)  # as preflight found them; remedies are checked against them

    @property
    def observes(self) -> bool:
        return self.settings.mode == "observe"

    @property
    def needs_restore(self) -> bool:
        """Whether each start comes up asleep. One that cannot be probed would never be seen to wake."""
        return bool(self.address and self.base.switch("--checkpoint-prepare-on-startup"))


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
    run_state: RunState = RunState.WAITING
    since: float = 0.0  # when this run state began
    due: float | None = 0.0  # when the machine next acts without an event
    reason: str = "starting vLLM"
    starts: int = 0
    spent: int = 0  # restarts that count against the budget
    streak: int = 0  # failures since the last stable period, for the back-off
    wait: ObstacleWait = field(default_factory=ObstacleWait)
    spawn_failing_since: float | None = None
    awaits_restore: bool = False  # while SERVING: vLLM answers, but generates only after /checkpoint/restore
    refundable: tuple[SpentRestart, ...] = ()
    was_reset: bool = False  # this start still has remedies that the history has dropped
    diagnosing: bool = False
    down: bool = False  # observe mode: the engine is dead, and left alone
    stop_stage: StopStage = StopStage.TOP_SIGNALLED  # while STOPPING
    outcome: int | None = None  # the exit status, once the end is decided

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    @property
    def public(self) -> PublicState:
        if self.run_state is RunState.ENDED:
            return "failed" if self.outcome else "stopped"
        if self.outcome is not None:
            return "stopping"
        if self.run_state is RunState.SERVING and (self.down or not self.awaits_restore):
            return "failed" if self.down else "serving"
        before_first = self.run_state is RunState.WAITING and self.starts == 0
        during_first = self.run_state in (RunState.STARTING, RunState.SERVING) and self.starts == 1
        return "starting" if before_first or during_first else "restarting"
