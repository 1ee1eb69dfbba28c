from dataclasses import replace

from prometheus_client.parser import text_string_to_metric_families

from tests.report.values import EVENTFUL, STARTING
from vguard import __version__
from vguard.core.failure import Cause
from vguard.core.status import WarningKind
from vguard.report.metrics import render_metrics


def samples(status):
    """{(metric, label values by label name...): value}"""
    families = text_string_to_metric_families(render_metrics(status).decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def test_the_values_of_an_eventful_life():
    assert {key: value for key, value in samples(EVENTFUL).items() if value} == {
        ("vguard_info", "8000", __version__, "0.35.0"): 1,
        ("vguard_start_time_seconds",): 1780478000,
        ("vguard_state", "serving"): 1,
        ("vguard_restarts_total", "gpu_oom"): 2,
        ("vguard_restarts_total", "hang"): 1,
        ("vguard_outage_seconds_total",): 71.5,
        ("vguard_degraded",): 1,
        ("vguard_next_start_ready",): 1,
        ("vguard_warning", "overloaded"): 1,
        ("vguard_gpu_memory_used_bytes", "2", "GPU-aa"): 72 * 2**30,
        ("vguard_gpu_memory_total_bytes", "2", "GPU-aa"): 80 * 2**30,
        ("vguard_shield_requests_total", "held"): 4,
        ("vguard_shield_requests_total", "replayed"): 2,
        ("vguard_shield_requests_total", "continued"): 1,
    }


def test_every_cause_is_there_before_it_happens():
    found = samples(STARTING)
    assert [found["vguard_restarts_total", cause.value] for cause in Cause] == [0] * len(Cause)
    assert (found["vguard_degraded",], found["vguard_hangs_unseen",]) == (0, 0)


def test_every_kind_of_warning_is_there_before_it_happens():
    found = samples(STARTING)
    assert [found["vguard_warning", kind.value] for kind in WarningKind] == [0] * len(WarningKind)


def test_memory_that_the_driver_withholds_is_absent_and_not_zero():
    assert not [key for key in samples(EVENTFUL) if "GPU-bb" in key]


def test_lost_streams_have_a_counter_of_their_own():
    found = samples(replace(EVENTFUL, shield={"held": 0, "streams_lost": 3}))
    assert [(key, value) for key, value in found.items() if "lost" in str(key)] == [
        (("vguard_shield_streams_lost_total",), 3)
    ]


def test_a_blind_spot_shows():
    assert samples(replace(EVENTFUL, hangs_unseen="headless"))["vguard_hangs_unseen",] == 1


def test_a_name_cannot_forge_a_series():
    found = samples(replace(STARTING, name='a"} 1\nvguard_forged{b="\udcff', vllm_version=None))
    assert ("vguard_info", 'a"} 1\\nvguard_forged{b="\\udcff', __version__, "") in found
    assert len(found) == len(samples(STARTING))
