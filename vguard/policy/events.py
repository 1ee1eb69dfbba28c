"""What the state machine is told, and what it asks for in return."""

from dataclasses import dataclass

from vguard.core.failure import Diagnosis, Hang, LoggedFigures, Obstacle
from vguard.core.history import History
from vguard.core.launch import Change, Launch
from vguard.recovery.situation import RecoveryContext


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class ReadinessChecked:
    """The answer to `CheckReadiness`."""

    obstacle: Obstacle | None


@dataclass(frozen=True)
class SpawnFailed:
    reason: str
    status: int


@dataclass(frozen=True)
class BeganServing:
    """vLLM has begun to serve."""

    figures: LoggedFigures
    epoch: float


@dataclass(frozen=True)
class Died:
    reason: str
    exit_status: int | None = None  # None while the top process lives
    hang: Hang | None = None


@dataclass(frozen=True)
class Diagnosed:
    incident_id: str
    diagnosis: Diagnosis
    context: RecoveryContext
    blamed: tuple[str, ...] = ()  # the incidents, this one among them, that one request is now known to have caused
    from_standby: bool = False


@dataclass(frozen=True)
class Cleared:
    """The start is gone, or `remains` says what would not go in time."""

    remains: str | None = None


@dataclass(frozen=True)
class StopAsked:
    signal: int


@dataclass(frozen=True)
class RestartAsked:
    pass


@dataclass(frozen=True)
class ResetAsked:
    pass


Event = (
    Tick
    | ReadinessChecked
    | SpawnFailed
    | BeganServing
    | Died
    | Diagnosed
    | Cleared
    | StopAsked
    | RestartAsked
    | ResetAsked
)


@dataclass(frozen=True)
class Say:
    text: str


@dataclass(frozen=True)
class CheckReadiness:
    """Find out whether anything stands in the way of this launch."""

    launch: Launch


@dataclass(frozen=True)
class Spawn:
    launch: Launch


@dataclass(frozen=True)
class Diagnose:
    """Find the cause of a death, to be answered with `Diagnosed`. With `kill`, end the tree too: `Cleared` follows."""

    death: Died
    kill: bool


@dataclass(frozen=True)
class SendSignal:
    number: int
    everyone: bool


@dataclass(frozen=True)
class AwaitEnd:
    """Wait for a tree that was asked to stop, to be answered with `Cleared`."""


@dataclass(frozen=True)
class SaveHistory:
    history: History


@dataclass(frozen=True)
class RecordIncident:
    """An incident, and what is done about it."""

    incident_id: str
    diagnosis: Diagnosis
    action: str
    steps: tuple[Change, ...]
    launch: Launch  # the next one


Action = Say | CheckReadiness | Spawn | Diagnose | SendSignal | AwaitEnd | SaveHistory | RecordIncident
