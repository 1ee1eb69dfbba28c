from vguard.core.samples import EngineSample, Scrape
from vguard.core.status import Load
from vguard.policy.load import STALE_AFTER, LoadMeter


def reading(at, *engines):
    return Scrape(at, {str(number): EngineSample((), **figures) for number, figures in enumerate(engines)})


def test_engines_and_ports_add_up_and_the_fullest_cache_shows():
    first = reading(0, {"requests": 5, "waiting": 3, "cache_used": 0.2}, {"requests": 1, "cache_used": 0.9})
    second = reading(0, {"requests": 4, "waiting": 1, "preemptions": 7})
    assert LoadMeter().measure(0, {8000: first, 8001: second}) == Load(6, 4, 0.9, 7, None, None)


def test_the_rate_is_that_of_the_last_readings():
    meter, generated = LoadMeter(), 0
    for now in range(100):
        if now % 5 == 0:
            scrape = reading(now, {"generated": generated, "prompt": 3 * now})
        load = meter.measure(now, {8000: scrape})
        generated += 1000 if now < 80 else 10
    assert (load.tokens_per_second, load.prompt_tokens_per_second) == (10, 3)


def test_a_counter_that_begins_again_gives_no_negative_rate():
    meter = LoadMeter()
    meter.measure(0, {8000: reading(0, {"generated": 900})})
    assert meter.measure(5, {8000: reading(5, {"generated": 4})}).tokens_per_second == 0


def test_figures_outlast_a_failed_reading_but_do_not_go_stale():
    meter = LoadMeter()
    assert meter.measure(0, {}) is None
    assert meter.measure(0, {8000: reading(0)}) is None
    load = meter.measure(5, {8000: reading(5, {"requests": 2})})
    assert meter.measure(10, {8000: reading(10)}) == load == Load(2, 0)
    assert meter.measure(6 + STALE_AFTER, {8000: reading(10)}) is None
