"""What the state machine is told, and what it asks for in return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vguard.core.failure import Diagnosis, Hang, LoggedFigures, Obstacle
from vguard.core.history import History
from vguard.core.launch import Change, Launch
from vguard.recovery.situation import RecoveryContext

if TYPE_CHECKING:
    from vguard.policy.state import Reload, Start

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
    has_suspect: bool = False  # for the first time, the shield had one request alone in the engine


@dataclass(frozen=True)
class Cleared:
    """The start is gone, or `remains` says what would not go in time."""

    remains: str | None = None


@dataclass(frozen=True)
class StopAsked:
    signal: int | None  # None for `vguard stop`


@dataclass(frozen=True)
class ReloadAsked:
    """A reload or restart has passed preflight."""

    reload: "Reload"
    is_unchanged: bool = False  # nor have vLLM's packages or the model's files changed since the next start began


@dataclass(frozen=True)
class ResetAsked:
    pass


@dataclass(frozen=True)
class Doubted:
    """The engine is probably stuck. With no reason, it has turned out not to be."""

    reason: str | None


@dataclass(frozen=True)
class Drained:
    """The answer to `AwaitDrain`."""


@dataclass(frozen=True)
class RoomChecked:
    """The answer to `CheckRoom`."""

    start: "Start"
    obstacle: str | None = None
    is_lasting: bool = False  # it will not pass while this launch runs


@dataclass(frozen=True)
class Prepared:
    """A start is parked, or as a spare has answered a request."""


@dataclass(frozen=True)
class Unusable:
    """A prepared start lives, but must go."""

    reason: str
    is_lasting: bool = False  # another would fare no better


StartEvent = BeganServing | Restored | Died | Diagnosed | Cleared | Doubted | Drained | Prepared | Unusable


@dataclass(frozen=True)
class OfOther:
    """An event of the start beside the current one."""

    event: StartEvent


Event = (
    Tick | ReadinessChecked | SpawnFailed | StartEvent | OfOther | RoomChecked | StopAsked | ReloadAsked | ResetAsked
)


# Actions


@dataclass(frozen=True)
class Say:
    text: str
    routine: bool = False  # progress, as opposed to trouble or a change


@dataclass(frozen=True)
class CheckReadiness:
    """Find out whether anything stands in the way of this start."""

    start: "Start"


@dataclass(frozen=True)
class Spawn:
    start: "Start"


@dataclass(frozen=True)
class CheckRoom:
    """Find out whether this start can be prepared beside the one that serves."""

    start: "Start"


@dataclass(frozen=True)
class Prepare:
    """Spawn the other start. If that fails, `Unusable` and `Cleared` follow."""

    start: "Start"


@dataclass(frozen=True)
class Swap:
    """The other start becomes the current one, and the reverse. A parked start is released."""


@dataclass(frozen=True)
class EndOther:
    """Stop the other start, and kill it after this long. `Cleared` follows."""

    timeout: float


@dataclass(frozen=True)
class AwaitDrain:
    """Wait for the shield's requests in flight, to be answered with `Drained`."""

    of_other: bool = False


@dataclass(frozen=True)
class ReloadEnded:
    """The answer to whoever asked for that reload."""

    number: int
    status: int
    text: str


@dataclass(frozen=True)
class Diagnose:
    """Find the cause of a death, to be answered with `Diagnosed`. With `kill`, end the tree too: `Cleared` follows."""

    death: Died
    kill: bool
    of_other: bool = False


@dataclass(frozen=True)
class SendSignal:
    number: int
    everyone: bool


@dataclass(frozen=True)
class AwaitEnd:
    """Wait for a tree that was asked to stop, to be answered with `Cleared`."""

    timeout: float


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
    is_covered: bool = False  # another start serves, so there is no outage
    restarts: bool = True  # the next restart is put down to this cause


@dataclass(frozen=True)
class ForwardRequests:
    """The shield, if there is one, passes requests on to the start that now serves."""

    keeps_former: bool = False  # the other start has had them until now


@dataclass(frozen=True)
class HoldNewRequests:
    """The shield keeps new requests waiting for the next start, and lets those in flight finish."""


@dataclass(frozen=True)
class HoldRequests:
    """The shield keeps requests waiting for the next start."""


@dataclass(frozen=True)
class TurnRequestsAway:
    """No start will follow, so the shield turns requests away."""


ShieldAction = ForwardRequests | HoldRequests | HoldNewRequests | AwaitDrain | TurnRequestsAway
ProcessAction = CheckReadiness | Spawn | CheckRoom | Prepare | Swap | EndOther | Diagnose | SendSignal | AwaitEnd
Action = Say | SaveHistory | RecordIncident | ReloadEnded | ProcessAction | ShieldAction
