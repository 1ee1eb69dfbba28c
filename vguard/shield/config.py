"""The proxy's configuration and limits. A new class here must be listed in `proxy_messages`, to reach the proxy."""

from dataclasses import dataclass, field

from vguard.releases import routes

COUNTS = ("held", "replayed", "continued", "quarantined", "streams_lost")


@dataclass(frozen=True)
class ShieldLimits:
    """Not options: docs/shield.md states them, and only tests pass others."""

    connections: int = 8192  # of clients. `capacity` lowers this, `forwarded` and `kept_bytes` to fit the host
    forwarded: int = 8192  # requests that are with vLLM at one time, apart from probes
    hold_count: int = 1000
    hold_seconds: float = 600.0  # of one request, over all its waits
    kept_bytes: int = 256 * 2**20  # of all requests, held or in flight
    body_bytes: int = 32 * 2**20
    sends: int = 8  # of one request
    stall_seconds: float = 60.0  # for a client that does not send its body, or does not read while others wait
    unread_seconds: float = 600.0  # for one that does not read, otherwise
    idle_seconds: float = 75.0  # above the 60 s of common load balancers, so that they close first
    crowded_idle_seconds: float = 10.0  # while others wait in the listen queue
    keep_alive_seconds: float = 2.0
    retry_after_seconds: int = 10
    trial_seconds: float = 10.0  # doubled, twice at most, when the crash repeats
    quarantine_seconds: float = 3600.0


@dataclass(frozen=True)
class TlsConfig:
    certfile: str
    keyfile: str | None = None
    ca_certs: str | None = None
    cert_reqs: int = 0
    ciphers: str | None = None
    refresh: bool = False


@dataclass(frozen=True)
class CorsConfig:
    origins: tuple[str, ...] = ()
    credentials: bool = False


@dataclass(frozen=True)
class ServerTraits:
    """The server's settings that decide whether and how a cut stream can be continued."""

    token_ids: bool = True  # it returns token ids, and they may be sent to /v1/completions
    reasoning_parser: bool = False
    tool_parser: bool = False
    penalties: bool = False  # a default presence or frequency penalty
    null_is_unlimited: bool = False  # `"max_tokens": null` at /v1/completions
    default_max_tokens: int | None = None
    max_tokens_cap: int | None = None
    model: str = ""  # a digest: equal for two starts that have the same model
    resume_key: str | None = field(default=None, repr=False)  # opens the resume hook; None if that is not in force


@dataclass(frozen=True)
class ProxyConfig:
    api_keys: tuple[str, ...] = ()
    guarded: tuple[str, ...] = routes.ALL_GUARDED
    root_path: str = ""
    trusted_proxies: str = "127.0.0.1,::1"
    tls: TlsConfig | None = None
    cors: CorsConfig = CorsConfig()
    limits: ShieldLimits = ShieldLimits()
    upstream_idle_seconds: float = 2.0  # below vLLM's own keep-alive time
    leftovers: tuple[str, ...] = ()  # socket files and their folders, to remove if the supervisor is killed


@dataclass(frozen=True)
class EngineCrash:
    """A crash that a request might have caused."""

    incident: str
    signature: str  # equal for two crashes with the same cause at the same place
    suspects_at_once: bool  # if not, a request is suspected only when it has been in the engine at two crashes


@dataclass(frozen=True)
class Ban:
    """Refuses one request, known by its digest; or, without one, all on these routes that match these fields."""

    routes: tuple[str, ...]
    digest: str | None
    fields: dict[str, str | None]  # see `protocol.fields`
    until: float  # by the monotonic clock, which processes share


@dataclass(frozen=True)
class Blame:
    """What a crash has shown about the request that was alone in the engine."""

    incident_ids: tuple[str, ...]  # that it caused, oldest first; none if that is not proven, or they spend restarts
    detail: str  # the request's route and the names of its fields, never their values
    is_first_lead: bool = False  # nothing is proven, but one more start can settle it
