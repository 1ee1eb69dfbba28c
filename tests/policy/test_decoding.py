"""The judge of decode stalls against made-up counters, read every 5 s."""

from dataclasses import replace

import pytest

from vguard.core.samples import EngineSample
from vguard.policy.hang.decoding import DecodingJudge, ProbeDecoding
from vguard.policy.hang.timeouts import HangTimeouts

PREFILLS = {"prompt": 900, "generated": 3, "first_tokens": 3}


def verdicts(grows, *, probe="waits", **gauges):
    """When in an hour the judge reported a stall, and how often it probed."""
    judge, times, probes = DecodingJudge(HangTimeouts.of(None, 300, True), 0), [], 0
    sample = replace(EngineSample((), requests=9, first_tokens=0), **gauges)
    for now in range(0, 3600, 5):
        sample = replace(sample, **{name: getattr(sample, name) + rate for name, rate in grows.items()})
        if (action := judge.scraped(now, sample)) == ProbeDecoding():
            probes += 1
            if probe != "is held in the API server":
                judge.stream_opened(now)
            if probe == "ends":
                judge.start_afresh(now)
        elif action:
            times.append(now)
    return times, probes


@pytest.mark.parametrize(
    ("grows", "gauges"),
    [
        (PREFILLS, {}),
        (PREFILLS, {"waiting": 5}),
        ({"prompt": 900}, {}),
        ({"prompt": 900}, {"waiting": 5, "first_tokens": None}),
        ({**PREFILLS, "finished": 1}, {}),
    ],
    ids=["first tokens only", "with a queue", "no tokens", "no count of first tokens", "some want one token"],
)
def test_a_stall_is_reported_once_after_the_timeout(grows, gauges):
    assert verdicts(grows, **gauges) == ([360], 1)


@pytest.mark.parametrize(
    ("grows", "more"),
    [
        ({**PREFILLS, "finished": 3}, {"probe": "ends"}),
        ({**PREFILLS, "finished": 3}, {"waiting": 500}),
        ({**PREFILLS, "finished": 3}, {"requests": 0}),
        ({**PREFILLS, "finished": 3}, {"probe": "is held in the API server"}),
        ({"prompt": 900}, {"waiting": 1}),
    ],
    ids=["one token each", "a full queue", "the probe is elsewhere", "a busy tokenizer", "one long prefill in chunks"],
)
def test_a_server_that_only_prefills_is_probed_and_not_stalled(grows, more):
    times, probes = verdicts(grows, **more)
    assert probes
    assert not times


@pytest.mark.parametrize(("grows", "gauges"), [({**PREFILLS, "generated": 4}, {}), ({}, {}), (PREFILLS, {"asleep": 1})])
def test_an_engine_that_decodes_stands_still_or_sleeps_is_not_probed(grows, gauges):
    assert verdicts(grows, **gauges) == ([], 0)
