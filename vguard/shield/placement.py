"""Whether a launch can stand behind the shield, and what has to change for that. Pure."""

import os
from collections.abc import Mapping
from typing import Any

from vguard.core.launch import Change, Endpoint, Launch, Value
from vguard.launch.edit import can_change
from vguard.releases import api_defaults, defaults, features, routes
from vguard.shield.capacity import within_memory
from vguard.shield.config import CorsConfig, ProxyConfig, ServerTraits, ShieldLimits, TlsConfig

_TLS_OFF: dict[str, Value] = {
    "--ssl-keyfile": None,
    "--ssl-certfile": None,
    "--ssl-ca-certs": None,
    "--ssl-cert-reqs": 0,
    "--enable-ssl-refresh": False,
}
# Flags that rule out resuming by token ids.
# Each may treat /v1/completions differently from chat, or the prompt differently from the output.
_EXTENSIONS = ("--middleware", "--logits-processors", "--watermark-config", "--skip-tokenizer-init")


def why_not(launch: Launch, public: Endpoint, mode: str) -> str | None:
    if mode != "act":
        return f"{mode} mode changes nothing"
    if launch.opaque:
        return "vLLM's arguments cannot be seen, so it cannot be moved to a private socket"
    if not public.listens:
        return "a headless rank takes no requests"
    if launch.get("--grpc"):
        return "it speaks HTTP, and this server gRPC"
    if launch.get("--data-parallel-multi-port-external-lb"):
        return "this launch serves on several ports"
    if (rust := defaults.rust_frontend(launch)) is not False:
        unknown = "the key check and the errors of vLLM's Rust front end are not known"
        return unknown if rust else f"{unknown}, and VLLM_USE_RUST_FRONTEND=auto may pick it (set it to 0)"
    if not public.uds and public.port == 0:
        return "port 0 names no port to own"
    if launch.get("--ssl-keyfile") and not launch.get("--ssl-certfile"):
        return "--ssl-keyfile is given without --ssl-certfile"
    for flag, off in _TLS_OFF.items():
        if launch.get(flag) and not can_change(launch, flag, off):
            return f"{flag} cannot be taken away from vLLM"
    return None


def takes_socket_file(launch: Launch) -> bool:
    """Where the version cannot be read, --uds might stop vLLM, so a loopback port is used."""
    return bool(launch.get("--uds")) or (launch.version is not None and features.UDS_FLAG.holds_for(launch.version))


def moves(launch: Launch, address: str | int) -> list[Change]:
    """The changes that put vLLM at `address`: a socket file, or a port on the loopback interface."""
    place: dict[str, Value] = (
        {"--uds": address} if isinstance(address, str) else {"--host": "127.0.0.1", "--port": address}
    )
    changes = [
        Change(flag, launch.get(flag), value, "the shield owns the public address") for flag, value in place.items()
    ]
    changes += [
        Change(flag, launch.get(flag), off, "the shield does the TLS")
        for flag, off in _TLS_OFF.items()
        if launch.get(flag)
    ]
    name = "FORWARDED_ALLOW_IPS"
    changes.append(Change(name, launch.get(name), "*", "vLLM learns the client's address from the shield"))
    return [change for change in changes if change.old != change.new]


def tls_of(launch: Launch) -> TlsConfig | None:
    def path(flag: str) -> str | None:
        given = launch.text(flag)
        return os.path.abspath(given) if given else None

    certfile = path("--ssl-certfile")
    if certfile is None:
        return None
    return TlsConfig(
        certfile=certfile,
        keyfile=path("--ssl-keyfile"),
        ca_certs=path("--ssl-ca-certs"),
        cert_reqs=launch.integer("--ssl-cert-reqs") or 0,
        ciphers=launch.text("--ssl-ciphers"),
        refresh=bool(launch.get("--enable-ssl-refresh")),
    )


def cors_of(launch: Launch) -> CorsConfig:
    origins = launch.get("--allowed-origins")
    if origins is None:
        origins = ["*"] if api_defaults.ALLOWS_ANY_ORIGIN.holds_for(launch.version) else []
    listed = origins if isinstance(origins, list) else [origins]
    return CorsConfig(tuple(each for each in listed if isinstance(each, str)), bool(launch.get("--allow-credentials")))


def config_for(launch: Launch, public: Endpoint, leftovers: tuple[str, ...], memory: int) -> ProxyConfig:
    """`memory` is what vguard and vLLM may use together."""
    keep_alive = launch.integer("VLLM_HTTP_TIMEOUT_KEEP_ALIVE")
    keep_alive = 5 if keep_alive is None else max(keep_alive, 0)
    return ProxyConfig(
        api_keys=public.api_keys,
        guarded=routes.guarded_prefixes(launch.version),
        root_path=launch.text("--root-path") or "",
        trusted_proxies=launch.env.get("FORWARDED_ALLOW_IPS", ProxyConfig.trusted_proxies),
        tls=tls_of(launch),
        cors=cors_of(launch),
        limits=within_memory(ShieldLimits(idle_seconds=max(ShieldLimits.idle_seconds, keep_alive)), memory),
        upstream_idle_seconds=min(ProxyConfig.upstream_idle_seconds, keep_alive / 2),
        leftovers=leftovers,
    )


def traits_of(launch: Launch, generation_config: Mapping[str, Any], resume_key: str | None = None) -> ServerTraits:
    """`generation_config` is the file that --generation-config selects."""
    override = launch.get("--override-generation-config")
    override = override if isinstance(override, dict) else {}
    defaults = {**generation_config, **override}
    is_own_file = launch.text("--generation-config") not in (None, "auto", "vllm")
    is_cap = is_own_file or features.MODEL_GENERATION_CONFIG_CAPS_TOKENS.holds_for(launch.version)
    default, cap = defaults.get("max_new_tokens"), (defaults if is_cap else override).get("max_new_tokens")
    structured = launch.get("--structured-outputs-config")
    return ServerTraits(
        token_ids=features.RETURNS_TOKEN_IDS.holds_for(launch.version) and not any(map(launch.get, _EXTENSIONS)),
        reasoning_parser=bool(
            launch.get("--reasoning-parser") or (isinstance(structured, dict) and structured.get("reasoning_parser"))
        ),
        tool_parser=bool(launch.get("--tool-call-parser")),
        penalties=bool(defaults.get("presence_penalty") or defaults.get("frequency_penalty")),
        null_is_unlimited=not api_defaults.NULL_MAX_TOKENS_IS_THE_DEFAULT.holds_for(launch.version),
        default_max_tokens=default if isinstance(default, int) else None,
        max_tokens_cap=cap if isinstance(cap, int) else None,
        resume_key=resume_key,
    )
