import pytest

from tests.recovery.support import launch_of
from vguard.core.launch import Change
from vguard.core.samples import EngineSample, Scrape
from vguard.policy.overload import OverloadJudge

LAUNCH = launch_of("--max-num-seqs 64 --max-num-batched-tokens 4096 --gpu-memory-utilization 0.8")


def engine(now, running=64, waiting=0, moves=True, **figures):
    return EngineSample((now * moves,), requests=running + waiting, waiting=waiting, **figures)


def warnings(*engines, seconds=600, launch=LAUNCH):
    """The warning at each second, for engines that are functions of the time and are read every five."""
    judge, found = OverloadJudge(launch), []
    for now in range(seconds):
        if now % 5 == 0:
            scrape = Scrape(now, {str(number): sample for number, one in enumerate(engines) if (sample := one(now))})
        found.append(judge.warning(now, {8000: scrape}, ()))
    return found


def changes(found):
    """The seconds at which the warning begins or ends."""
    return [now for now in range(1, len(found)) if bool(found[now]) != bool(found[now - 1])]


def test_a_full_cache_with_a_queue_and_preemptions_is_one_warning_with_the_figures():
    found = warnings(lambda now: engine(now, 12, 38, cache_used=1.0, preemptions=now // 5))
    assert changes(found) == [150]
    assert found[-1] == (
        "up to 38 requests wait while 12 run, the KV cache is 100% full, and 6 were preempted in 30 s. "
        "The KV cache is the limit: raise --gpu-memory-utilization from 0.8, or add a replica. "
        "A lower --max-num-seqs makes requests wait in place of redoing their work"
    )


def test_preemptions_that_go_on_need_no_queue():
    assert changes(warnings(lambda now: engine(now, preemptions=now // 20))) == [150]


HEALTHY = {
    "a full batch and cache": lambda now: engine(now, cache_used=0.99),
    "vguard's own request waits": lambda now: engine(now, 4, 1),
    "a few wait beside many": lambda now: engine(now, 200, 15),
    "a burst": lambda now: engine(now, waiting=500 * (100 < now < 190), preemptions=min(max(now, 100), 190)),
    "short bursts that recur": lambda now: engine(now, waiting=50 * (now % 30 < 15)),
    "old preemptions": lambda now: engine(now, preemptions=900),
    "waiting for KV transfers": lambda now: engine(now, 8, 30, deferred=30),
    "paused or hung": lambda now: engine(now, 8, 30, moves=False),
    "no metrics": lambda now: None,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_this_is_no_overload(name):
    assert not any(warnings(HEALTHY[name]))


def test_a_lull_does_not_end_the_warning_but_a_lasting_calm_does():
    found = warnings(lambda now: engine(now, waiting=0 if 200 < now < 280 or now > 420 else 30))
    assert changes(found) == [150, 570]


def test_the_warning_does_not_outlive_the_metrics():
    assert changes(warnings(lambda now: now <= 200 and engine(now, waiting=30))) == [150, 350]


def test_one_full_engine_is_not_hidden_by_the_others():
    found = warnings(lambda now: engine(now, 64, 9), lambda now: engine(now, 60), lambda now: engine(now, 60))
    assert found[-1].startswith("on 1 of 3 engines, up to 9 requests wait while 64 run")


@pytest.mark.parametrize(
    ("launch", "running", "cache_used", "advice"),
    [
        (LAUNCH, 64, 0.3, "raise --max-num-seqs from 64"),
        (LAUNCH, 64, 0.97, "raise --gpu-memory-utilization from 0.8"),
        (LAUNCH, 5, 0.3, "raise --max-num-batched-tokens from 4096"),
        (launch_of("", "0.8.1"), 5, 0.97, "raise --gpu-memory-utilization from 0.9"),
        (launch_of(""), 5, 0.97, "add GPUs or a replica"),
        (launch_of("--kv-cache-memory-bytes 4096"), 5, 0.97, "raise --kv-cache-memory-bytes from 4096"),
        (launch_of("--enable-lora --max-loras 2"), 5, 0.3, "raise --max-loras from 2"),
        (LAUNCH.with_changes([Change("--max-num-seqs", 64, 32, "")]), 32, 0.3, "vguard has set --max-num-seqs to 32"),
    ],
)
def test_the_advice_names_what_holds_it_back(launch, running, cache_used, advice):
    assert advice in warnings(lambda now: engine(now, running, 20, cache_used=cache_used), launch=launch)[-1]
