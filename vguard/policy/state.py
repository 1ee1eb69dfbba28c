"""Where the supervisor stands, and the fixed facts that it decides by."""

import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from vguard.core.facts import Facts
from vguard.core.failure import Cause
from vguard.core.history import History
from vguard.core.launch import Change, Launch
from vguard.core.status import NextKind, PublicState
from vguard.policy.events import BeganServing, ReloadEnded
from vguard.settings import Settings


class RunState(Enum):
    WAITING = "waiting"  # for the back-off to pass, and then for obstacles to clear
    STARTING = "starting"
    SERVING = "serving"
    DRAINING = "draining"  # requests in flight finish, before a stop or a restart
    CLEARING = "clearing"  # a dead or stuck start is examined and removed
    STOPPING = "stopping"  # a start is shut down on request, for good or for a restart
    ENDED = "ended"


class StopStage(Enum):
    TOP_SIGNALLED = "the top process was signalled"
    ALL_SIGNALLED = "every process was signalled"
    KILLED = "every process was killed"


class Role(Enum):
    """Of the start that vguard holds beside the current one."""

    PREPARING = "preparing"
    READY = "ready"
    DRAINING = "draining"  # it has been replaced, and finishes its requests
    DOUBTED = "doubted"  # it has lost its traffic to the spare, and is not yet proved to hang
    ENDING = "ending"


@dataclass(frozen=True)
class RunConfig:
    """What stays the same for the whole run of vguard."""

    settings: Settings
    address: str | None = None  # None if it cannot be probed

    @property
    def observes(self) -> bool:
        return self.settings.mode == "observe"

    @property
    def next_kind(self) -> NextKind:
        return "spare" if self.settings.spare_gpus else "standby"

    @property
    def keeps_next_start(self) -> bool:
        return bool(self.settings.standby or self.settings.spare_gpus) and not self.observes


@dataclass(frozen=True)
class AskedLaunch:
    """A launch that the user has asked for, and that has passed preflight."""

    base: Launch  # with preflight's fixes
    facts: Facts = field(default_factory=Facts)  # as preflight found them; remedies are checked against them
    number: int = 0  # rises with each reload and restart
    draining: tuple[Change, ...] = ()  # what has vLLM itself drain, where no shield does


@dataclass(frozen=True)
class Reload:
    """A launch that is to replace the present one, and has not served yet. A requested restart is one too."""

    asked: AskedLaunch
    history: History | None = None  # None if the launch is the same, and so keeps its history
    is_restart: bool = False

    @property
    def verb(self) -> str:
        return "restart" if self.is_restart else "reload"


@dataclass(frozen=True)
class Start:
    """What one start of vLLM runs."""

    asked: AskedLaunch
    launch: Launch
    degraded: tuple[Change, ...] = ()  # the remedies in `launch`
    on_spare_gpus: bool = False


@dataclass(frozen=True)
class OtherStart:
    start: Start
    role: Role = Role.PREPARING
    since: float = 0.0  # when it took that role
    came_up: BeganServing | None = None  # of a spare
    has_served: bool = False  # it has had traffic in its last role, or has it still
    is_taken_as_it_is: bool = False  # it serves next, although it lacks the newest remedy


@dataclass(frozen=True)
class Preparation:
    """Where the next start stands while there is no other start."""

    due: float | None = 0.0  # None while its check runs, or if it cannot be prepared at all
    failures: int = 0  # in a row, for the back-off
    why_not: str = ""  # it is not ready
    is_impossible: bool = False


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

    asked: AskedLaunch  # the last that has served, or else the first
    history: History = field(default_factory=History)  # of `asked`
    running: Start | None = None  # the current start, or the last
    from_prepared: bool = False  # it was prepared beside the one before it
    on_spare_gpus: bool = False  # where the current start is, or will be
    other: OtherStart | None = None
    preparation: Preparation = Preparation()
    needs_remedy: bool = False  # the spare that took over lacks one, so it gives way as soon as the next is ready
    reload: Reload | None = None
    failed_reload: ReloadEnded | None = None  # the answer, kept until the last good launch serves again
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
    diagnosing: bool = False
    down: bool = False  # observe mode: the engine is dead, and left alone
    stop_stage: StopStage = StopStage.TOP_SIGNALLED  # while STOPPING
    stop_signal: int = signal.SIGTERM  # while DRAINING and STOPPING
    stop_began: float = 0.0  # from when --stop-timeout counts
    outcome: int | None = None  # the exit status, once the end is decided

    @property
    def restarts(self) -> int:
        return max(0, self.starts - 1)

    @property
    def degraded(self) -> tuple[Change, ...]:
        """The remedies of the start that lives, or else of the next."""
        lives = self.run_state in (RunState.STARTING, RunState.SERVING, RunState.DRAINING, RunState.STOPPING)
        return self.running.degraded if self.running and lives else self.history.degraded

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
