"""Work that an operator can ask of vLLM, during which a healthy engine answers nothing. Pure."""

from dataclasses import dataclass

from vguard.core.launch import Launch

_RECOVERY_WINDOW = 120.0  # engine_recovery_timeout_sec in config/fault_tolerance.py


@dataclass(frozen=True)
class LoggedCall:
    """A long call whose beginning and end show in vLLM's output."""

    begins: bytes
    ends: tuple[bytes, ...]


# entrypoints/serve/profile/api_router.py, and the access log, which also shows a call that failed.
_PROFILE = LoggedCall(b"Stopping profiler...", (b"Profiler stopped.", b"/stop_profile HTTP/"))
_WEIGHT_UPDATE = LoggedCall(b'/start_weight_update HTTP/1.1" 200', (b"/finish_weight_update HTTP/",))

# In the access log. The calls of entrypoints/serve/dev/ after which the engine may hold no weights, or half of them.
WEIGHT_CALLS = (b"/wake_up", b"/collective_rpc", b"/start_weight_update", b"/update_weights")
ANY_CALL = b" HTTP/1."


def _profiles(launch: Launch) -> str | None:
    return next((name for name in ("--profiler-config", "VLLM_TORCH_PROFILER_DIR") if launch.get(name)), None)


def _has_dev_routes(launch: Launch) -> str | None:
    """/collective_rpc and the weight updates are among them: `register_vllm_dev_api_routers`."""
    return "VLLM_SERVER_DEV_MODE" if launch.integer("VLLM_SERVER_DEV_MODE") else None


def allows_long_calls(launch: Launch) -> str | None:
    """The setting, if any, that opens a route whose work runs in the engine's loop with no time limit."""
    loads_adapters = (launch.text("VLLM_ALLOW_RUNTIME_LORA_UPDATING") or "").strip().lower() in ("1", "true")
    return (
        _profiles(launch)
        or _has_dev_routes(launch)
        or ("--weight-transfer-config" if launch.get("--weight-transfer-config") else None)
        or ("VLLM_ALLOW_RUNTIME_LORA_UPDATING" if loads_adapters else None)
    )


def has_weight_routes(launch: Launch) -> bool:
    return bool(_has_dev_routes(launch) or launch.get("--weight-transfer-config"))


def logged_calls(launch: Launch) -> list[LoggedCall]:
    """Only those that this launch has a route for: of any other, the text could only be a client's."""
    updates = has_weight_routes(launch)
    return [call for call, allowed in ((_PROFILE, _profiles(launch)), (_WEIGHT_UPDATE, updates)) if allowed]


def is_fault_tolerant(launch: Launch) -> bool:
    """The config alone turns it on: `__post_init__` in engine/arg_utils.py."""
    return bool(launch.switch("--enable-fault-tolerance")) or launch.get("--fault-tolerance-config") is not None


def recovery_window(launch: Launch) -> float:
    """How long a faulted engine waits to be told to go on, before it exits by itself."""
    if not is_fault_tolerant(launch):
        return 0.0
    config = launch.get("--fault-tolerance-config")
    given = config.get("engine_recovery_timeout_sec") if isinstance(config, dict) else None
    try:
        return max(0.0, float(str(given)))
    except ValueError:
        return _RECOVERY_WINDOW
