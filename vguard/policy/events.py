"""What the state machine is told, and what it asks for in return."""

from dataclasses import dataclass

from vguard.core.failure import Diagnosis, Hang, LoggedFigures, Obstacle
from vguard.core.history import History
from vguard.core.launch import Change, Launch
from vguard.recovery.situation import RecoveryContext

# Events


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
    not_found: bool  # the command is missing, or cannot be executed


@dataclass(frozen=True)
class BeganServing:
    """vLLM has begun to serve."""

    figures: LoggedFigures
    epoch: float


@dataclass(frozen=True)
class Restored:
    """An engine that came up prepared for a checkpoint has been restored, and can generate."""


@dataclass(frozen=True)
class Died:
    """vLLM has exited, or a watcher has found its engine dead or hung."""

    reason: str
    exit_status: int | None = None  # None while the top process lives
    hang: Hang | None = None
    peer_first: bool = False  # another rank of the launch went first


@dataclass(frozen=True)
class Diagnosed:
    incident_id: str
    diagnosis: Diagnosis
    context: RecoveryContext
    blamed: tuple[str, ...] = ()  # the incidents, this one among them, that one request is now known to have caused
    from_standby: bool = False
    has_suspect: bool = False  # for the first time, the shield had one request alone in the engine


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
    | Restored
    | Died
    | Diagnosed
    | Cleared
    | StopAsked
    | RestartAsked
    | ResetAsked
)


# Actions


@dataclass(frozen=True)
class Say:
    text: str
    routine: bool = False  # progress, as opposed to trouble or a change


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


@dataclass(frozen=True)
class ForwardRequests:
    """The shield, if there is one, passes requests on to the start that now serves."""


@dataclass(frozen=True)
class HoldRequests:
    """The shield keeps requests waiting for the next start."""


@dataclass(frozen=True)
class TurnRequestsAway:
    """No start will follow, so the shield turns requests away."""


@dataclass(frozen=True)
class PrepareStandby:
    """Get the next start ready, now that this one serves."""


ShieldAction = ForwardRequests | HoldRequests | TurnRequestsAway
ProcessAction = CheckReadiness | Spawn | PrepareStandby | Diagnose | SendSignal | AwaitEnd
Action = Say | SaveHistory | RecordIncident | ProcessAction | ShieldAction
