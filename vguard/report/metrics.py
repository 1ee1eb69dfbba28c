"""The status as Prometheus metrics."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vguard import __version__
from vguard.core.failure import Cause
from vguard.core.status import PublicState, Status, WarningKind
from vguard.core.text import printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render_metrics(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    return generate_latest(registry)


class _StatusCollector(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        yield from _instance(self._status)
        yield from _gpus(self._status)
        yield from _shield(self._status)


def _instance(status: Status) -> Iterator[Metric]:
    info = GaugeMetricFamily("vguard_info", "Always 1.", labels=["name", "version", "vllm_version"])
    info.add_metric([printable(status.name), __version__, printable(status.vllm_version or "")], 1)
    yield info
    yield GaugeMetricFamily("vguard_start_time_seconds", "When vguard started, since the epoch.", status.started_at)

    state = GaugeMetricFamily("vguard_state", "1 for the state that vLLM is in, 0 for the others.", labels=["state"])
    for name in get_args(PublicState):
        state.add_metric([name], status.state == name)
    yield state

    # Every cause starts at 0, because increase() misses the event that creates a series.
    restarts = CounterMetricFamily("vguard_restarts_total", "Restarts of vLLM, by cause.", labels=["cause"])
    for cause in dict.fromkeys([*map(str, Cause), "requested", *status.restarts_by_cause]):
        restarts.add_metric([cause], status.restarts_by_cause.get(cause, 0))
    yield restarts

    yield CounterMetricFamily(
        "vguard_outage_seconds_total", "Time not serving, since vLLM first served.", status.outage_seconds
    )
    yield GaugeMetricFamily("vguard_degraded", "1 while a remedy for a failure is in force.", bool(status.degraded))
    yield GaugeMetricFamily(
        "vguard_hangs_unseen", "1 if vguard cannot notice a hang of this launch.", status.hangs_unseen is not None
    )

    if status.next_start and status.next_start.state != "impossible":
        is_ready = status.next_start.state == "ready"
        yield GaugeMetricFamily("vguard_next_start_ready", "1 while the standby or spare can take over.", is_ready)

    warning = GaugeMetricFamily("vguard_warning", "1 while there is a warning of this kind.", labels=["kind"])
    for kind in WarningKind:
        warning.add_metric([kind.value], any(one.kind is kind for one in status.warnings))
    yield warning


def _gpus(status: Status) -> Iterator[Metric]:
    used = GaugeMetricFamily(
        "vguard_gpu_memory_used_bytes", "GPU memory used by all processes.", labels=["gpu", "uuid"]
    )
    total = GaugeMetricFamily("vguard_gpu_memory_total_bytes", "The GPU's memory.", labels=["gpu", "uuid"])
    for family, values in ((used, [gpu.used for gpu in status.gpus]), (total, [gpu.total for gpu in status.gpus])):
        for gpu, value in zip(status.gpus, values, strict=True):
            if value is not None:
                family.add_metric([str(gpu.index), printable(gpu.uuid)], value)
        if family.samples:
            yield family


def _shield(status: Status) -> Iterator[Metric]:
    if status.shield:
        requests = CounterMetricFamily(
            "vguard_shield_requests_total", "Requests that the shield stepped in for.", labels=["action"]
        )
        for action, count in status.shield.items():
            if action != "streams_lost":
                requests.add_metric([action], count)
        yield requests
        yield CounterMetricFamily(
            "vguard_shield_streams_lost_total",
            "Streams that were cut, and that the shield could not continue.",
            status.shield.get("streams_lost", 0),
        )
