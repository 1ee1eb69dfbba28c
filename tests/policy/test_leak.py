import math
import random

import pytest

from vguard.core.samples import MemoryUse
from vguard.policy.leak import LeakJudge

MIB, GIB, MINUTE, HOUR, DAY = 2**20, 2**30, 60, 3600, 86400
ROOM = 16 * GIB


def follow(growth, seconds, others=lambda now: 0, requests=lambda now: 0, noise=8 * MIB, room=ROOM):
    """Returns the judge, and the time and the leak at each beginning or end of the warning."""
    judge, changes, chance = LeakJudge(), [], random.Random(1)
    for now in range(0, int(seconds), 10 if seconds < DAY else 60):
        held = int(growth(now) + chance.uniform(0, noise))
        before = judge.leak
        judge.saw(5000.0 + now, MemoryUse(6 * GIB + held, max(0, room - held - others(now)), requests(now)))
        if bool(before) != bool(judge.leak):
            changes.append((now, judge.leak))
    return judge, changes


@pytest.mark.parametrize("lasts", [15 * MINUTE, HOUR, 8 * HOUR, 3 * DAY])
def test_a_leak_of_any_pace_is_told_once_with_half_of_the_time_left(lasts):
    judge, changes = follow(lambda now: ROOM * now / lasts, lasts)
    ((at, leak),) = changes
    assert 0.24 * lasts < at < 0.5 * lasts
    assert leak.seconds_left == pytest.approx(lasts - at, rel=0.2)
    assert judge.leak.room < judge.leak.grown / 4


def test_the_warning_has_the_time_left():
    judge, _ = follow(lambda now: 2 * GIB * now / HOUR, 3 * HOUR + 1, noise=0)
    assert judge.warning.startswith("vLLM's host memory has grown steadily by 5.3 GiB in 2 h 40 min. At this pace")
    assert "GiB that are left last 5 h 1 min" in judge.warning


def working_hours(now):
    return now // DAY * 10 * HOUR + min(now % DAY, 10 * HOUR)


LEAKS = {
    "that begins after days": (lambda now: max(0, now - 2 * DAY) * ROOM / HOUR, 2 * DAY + HOUR),
    "in steps": (lambda now: now // (10 * MINUTE) * GIB / 2, 5 * HOUR),
    "under bursts of load": (lambda now: ROOM * now / (4 * HOUR) + 3 * GIB * (now % 700 < 200), 3 * HOUR),
    "only in working hours": (lambda now: working_hours(now) * 1.5 * GIB / (10 * HOUR), 9 * DAY),
}


@pytest.mark.parametrize("name", LEAKS)
def test_an_uneven_leak_is_told_once(name):
    growth, seconds = LEAKS[name]
    _, ((at, _),) = follow(growth, seconds)
    assert growth(at) < 0.6 * ROOM


HEALTHY = {
    "a cache that fills in minutes": lambda now: 3.5 * GIB * min(1, now / (8 * MINUTE)),
    "a cache that fills in hours": lambda now: 3.5 * GIB * min(1, now / (3 * HOUR)),
    "a large cache that fills ever more slowly": lambda now: 5 * GIB * (1 - math.exp(-now / (20 * MINUTE))),
    "a jump beside a slow creep": lambda now: 10 * GIB * (now > HOUR) + now / MINUTE * MIB,
    "three jumps": lambda now: 4 * GIB * min(3, now // HOUR),
    "ever larger bursts": lambda now: ROOM * now / (7 * HOUR) * (now % 60 < 40),
    "garbage that is collected": lambda now: 3 * GIB * (now % 1200) / 1200,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_this_is_no_leak(name):
    assert follow(HEALTHY[name], 6 * HOUR)[1] == []


def test_a_second_start_that_takes_the_room_is_no_leak():
    assert follow(lambda now: 0, HOUR, others=lambda now: min(ROOM - 50 * MIB, now * 20 * MIB))[1] == []


def test_a_queue_that_grows_is_no_leak():
    assert follow(lambda now: now * 4 * MIB, HOUR, requests=lambda now: now // 2)[1] == []


@pytest.mark.parametrize("minutes", [10, 30, 70, 90, 200, 350])
def test_the_warning_ends_for_good_when_a_large_cache_levels_off(minutes):
    _, ((_, leak), (end, none)) = follow(lambda now: 12 * GIB * min(1, now / MINUTE / minutes), 20 * HOUR)
    assert (bool(leak), none) == (True, None)
    assert minutes < end / MINUTE < 1.5 * minutes + 10
