"""What the supervisor and the proxy's process say to each other. The first order is `ProxySetup`."""

from dataclasses import dataclass

from vguard.messages import MessageCodec
from vguard.shield.config import Blame, CorsConfig, ProxyConfig, ServerTraits, ShieldLimits, TlsConfig


@dataclass(frozen=True)
class EngineUp:
    address: str | int  # a socket file, or a port on the loopback interface
    traits: ServerTraits


@dataclass(frozen=True)
class EngineDown:
    """Hold requests until the next `EngineUp`."""


@dataclass(frozen=True)
class RefuseRequests:
    """vguard is stopping: refuse the requests that are held, and new ones."""


@dataclass(frozen=True)
class CloseProxy:
    """Finish sending the answers that are under way, and exit."""


ProxyState = EngineUp | EngineDown | RefuseRequests | CloseProxy


@dataclass(frozen=True)
class ProxySetup:
    config: ProxyConfig
    banned: dict[str, float]  # the quarantine of an earlier proxy
    state: ProxyState


@dataclass(frozen=True)
class EngineCrashed:
    """Answered with `CrashVerdict`."""

    incident: str
    traceback: str | None  # its id


@dataclass(frozen=True)
class ProxyHeartbeat:
    counts: dict[str, int]  # since this proxy started
    open_streams: int


@dataclass(frozen=True)
class CrashVerdict:
    incident: str
    blame: Blame | None
    banned: dict[str, float]


@dataclass(frozen=True)
class ProxyCannotStart:
    reason: str


@dataclass(frozen=True)
class ProxyWarning:
    text: str


ProxyOrder = ProxySetup | ProxyState | EngineCrashed
ProxyReport = ProxyHeartbeat | CrashVerdict | ProxyCannotStart | ProxyWarning
ORDERS: MessageCodec[ProxyOrder] = MessageCodec(
    ProxySetup,
    EngineUp,
    EngineDown,
    RefuseRequests,
    CloseProxy,
    EngineCrashed,
    nested=(CorsConfig, ProxyConfig, ServerTraits, ShieldLimits, TlsConfig),
)
REPORTS: MessageCodec[ProxyReport] = MessageCodec(
    ProxyHeartbeat, CrashVerdict, ProxyCannotStart, ProxyWarning, nested=(Blame,)
)
