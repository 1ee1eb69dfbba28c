"""What the supervisor and the proxy's process say to each other. The first order is `ProxySetup`."""

from dataclasses import dataclass

from vguard.messages import MessageCodec
from vguard.shield.config import Ban, Blame, CorsConfig, EngineCrash, ProxyConfig, ServerTraits, ShieldLimits, TlsConfig


@dataclass(frozen=True)
class EngineUp:
    address: str | int  # a socket file, or a port on the loopback interface
    traits: ServerTraits
    keeps_former: bool = False  # the start that served until now finishes its requests, until `FormerEngineDown`


@dataclass(frozen=True)
class EngineDraining:
    """Hold new requests until the next `EngineUp`, and let those in flight finish."""


@dataclass(frozen=True)
class EngineDown:
    """Hold requests until the next `EngineUp`."""


@dataclass(frozen=True)
class RefuseRequests:
    """vguard is stopping: refuse the requests that are held, and new ones."""


@dataclass(frozen=True)
class CloseProxy:
    """Finish sending the answers that are under way, and exit."""


ProxyState = EngineUp | EngineDraining | EngineDown | RefuseRequests | CloseProxy


@dataclass(frozen=True)
class ProxySetup:
    config: ProxyConfig
    bans: tuple[Ban, ...]  # the quarantine of an earlier proxy
    state: ProxyState


@dataclass(frozen=True)
class Reconfigure:
    """A reload has brought other keys, TLS files or CORS rules. The limits stay."""

    config: ProxyConfig


@dataclass(frozen=True)
class FormerEngineDown:
    crashed: bool  # if so, its requests wait briefly for an `EngineCrash` or `NoRequestToBlame`


@dataclass(frozen=True)
class NoRequestToBlame:
    """In place of an `EngineCrash`."""


@dataclass(frozen=True)
class ReportWhenDrained:
    """Answered with `DrainEnded` once no request is with the start that serves, or with the former one."""

    number: int
    former: bool


@dataclass(frozen=True)
class DrainEnded:
    number: int


@dataclass(frozen=True)
class LiftBans:
    """End every quarantine, and forget all suspicion."""


@dataclass(frozen=True)
class ProxyHeartbeat:
    counts: dict[str, int]  # since this proxy started
    open_streams: int
    isolating: int  # suspects


@dataclass(frozen=True)
class TrialBegan:
    """Suspects run one at a time. Sent once for each start of vLLM."""

    suspects: int
    seconds: float  # the longest that other requests will wait


@dataclass(frozen=True)
class CrashVerdict:
    """The answer to an `EngineCrash`."""

    incident: str
    blame: Blame | None
    bans: tuple[Ban, ...]


@dataclass(frozen=True)
class ProxyCannotStart:
    reason: str


@dataclass(frozen=True)
class ProxyWarning:
    text: str


ProxyOrder = (
    ProxySetup
    | ProxyState
    | Reconfigure
    | FormerEngineDown
    | EngineCrash
    | NoRequestToBlame
    | ReportWhenDrained
    | LiftBans
)
ProxyReport = ProxyHeartbeat | TrialBegan | CrashVerdict | DrainEnded | ProxyCannotStart | ProxyWarning
ORDERS: MessageCodec[ProxyOrder] = MessageCodec(
    ProxySetup,
    EngineUp,
    EngineDraining,
    EngineDown,
    Reconfigure,
    FormerEngineDown,
    NoRequestToBlame,
    ReportWhenDrained,
    RefuseRequests,
    CloseProxy,
    EngineCrash,
    LiftBans,
    nested=(Ban, CorsConfig, ProxyConfig, ServerTraits, ShieldLimits, TlsConfig),
)
REPORTS: MessageCodec[ProxyReport] = MessageCodec(
    ProxyHeartbeat, TrialBegan, CrashVerdict, DrainEnded, ProxyCannotStart, ProxyWarning, nested=(Ban, Blame)
)
