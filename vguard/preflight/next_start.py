"""Whether a launch can have its next start prepared beside it."""

from vguard.core.launch import Launch
from vguard.releases import defaults

_FIXED_PORTS = (
    *("--kv-transfer-config", "--ec-transfer-config", "--kv-events-config"),
    *("--master-port", "--data-parallel-rpc-port"),
)


def _why_no_second(launch: Launch, gpu_count: int | None) -> str | None:
    if launch.opaque:
        return "vLLM's arguments cannot be seen"
    if defaults.uses_ray(launch, gpu_count):
        return "Ray places vLLM's workers"
    if defaults.is_multi_node(launch):
        return "the launch spans several nodes"
    return None


def why_no_parking(launch: Launch, gpu_count: int | None) -> str | None:
    if why := _why_no_second(launch, gpu_count):
        return why
    if launch.get("--distributed-executor-backend") not in (None, "uni", "mp"):
        return "vguard does not know this executor"
    if defaults.most_engines_or_servers(launch) > 1:
        return "with several engines or API servers, vLLM does not wait for ever for its workers"
    if launch.get("--grpc") or defaults.rust_frontend(launch) is not False:
        return "only vLLM's Python HTTP server can wait for its port"
    return None


def why_no_spare(launch: Launch, gpu_count: int | None) -> str | None:
    if why := _why_no_second(launch, gpu_count):
        return why
    if flag := next(filter(launch.get, _FIXED_PORTS), None):
        return f"{flag} may name a port, which two vLLMs cannot share"
    if launch.switch("--checkpoint-prepare-on-startup"):
        return "with --checkpoint-prepare-on-startup, a start does not serve by itself"
    return None
