"""The quarantine around a switch, when a spare serves before the former engine has its verdict."""

from tests.shield.proxy.test_quarantine import request
from vguard.shield.config import EngineCrash, ShieldLimits
from vguard.shield.proxy.experiments import ControlRequest
from vguard.shield.proxy.quarantine import MAX_LONE_CRASHES, VERDICT_SECONDS, Quarantine, RequestOutcome

POISON, FRESH = request("POISON"), request("fresh")


def crash(number=1):
    return EngineCrash(f"i{number}", "T", suspects_at_once=True)


def serving(*requests):
    quarantine = Quarantine(ShieldLimits())
    quarantine.opened(0)
    assert list(quarantine.admit(requests, 1)) == list(requests)
    return quarantine


def switch_after_death(quarantine, now, *cut):
    quarantine.closed(now)
    quarantine.opened(now, keeps_former=True)
    for each in cut:
        quarantine.ended(each, RequestOutcome.CUT, now)


def test_only_what_was_in_the_dead_engine_waits_for_the_verdict_and_then_runs_alone():
    quarantine = serving(POISON)
    switch_after_death(quarantine, 2, POISON)
    retry = request("POISON")
    assert quarantine.admit([POISON, retry, FRESH], 2) == [FRESH]
    assert quarantine.has_crash_to_record
    assert quarantine.crashed(crash(), 3) is None
    assert not quarantine.has_crash_to_record
    assert not quarantine.admit([POISON], 3)
    quarantine.ended(FRESH, RequestOutcome.SERVED, 3)
    assert list(quarantine.admit([request("other"), POISON], 3)) == [POISON]
    assert quarantine.isolating == 1  # what the spare had in flight at the verdict is no suspect


def test_a_verdict_that_never_comes_holds_nothing_for_long():
    quarantine = serving(POISON)
    switch_after_death(quarantine, 2, POISON)
    assert quarantine.verdict_due == 2 + VERDICT_SECONDS
    assert not quarantine.admit([POISON], 1.9 + VERDICT_SECONDS)
    assert quarantine.admit([POISON], 2 + VERDICT_SECONDS) == [POISON]


def test_a_cause_that_is_no_requests_fault_frees_them_at_once():
    quarantine = serving(POISON)
    switch_after_death(quarantine, 2, POISON)
    quarantine.forget_former()
    assert quarantine.admit([POISON, FRESH], 2) == [POISON, FRESH]


def test_while_there_are_suspects_all_wait_for_the_verdict():
    quarantine = serving(POISON)
    switch_after_death(quarantine, 2, POISON)
    quarantine.crashed(crash(), 2)
    assert list(quarantine.admit([POISON], 3)) == [POISON]
    switch_after_death(quarantine, 4, POISON)
    assert not quarantine.admit([FRESH], 4)


def test_a_former_engine_that_lives_holds_nothing_back_and_is_not_charged_with_the_others_crash():
    quarantine = serving(FRESH)
    quarantine.opened(2, keeps_former=True)
    assert (quarantine.admit([POISON], 2), quarantine.has_crash_to_record) == ([POISON], False)
    quarantine.closed(3)
    quarantine.ended(POISON, RequestOutcome.CUT, 3)
    quarantine.crashed(crash(), 3)
    quarantine.opened(4)
    assert (list(quarantine.admit([FRESH, POISON], 4)), quarantine.isolating) == ([POISON], 1)


def test_a_request_that_cannot_be_blamed_is_refused_only_for_a_moment():
    """The spare serves on for days, so no next start lifts the refusal."""
    quarantine = serving(POISON)
    for number in range(MAX_LONE_CRASHES + 1):
        now = 10.0 * (number + 1)
        switch_after_death(quarantine, now, POISON)
        quarantine.crashed(crash(number), now)
        if quarantine.has_given_up_on(POISON, now):
            break
        while isinstance(sent := quarantine.admit([POISON], now)[0], ControlRequest):
            quarantine.ended(sent, RequestOutcome.REJECTED, now)
    assert (quarantine.has_given_up_on(POISON, now), quarantine.bans) == (True, ())
    assert not quarantine.has_given_up_on(POISON, now + 60)


def test_what_the_former_engine_serves_is_no_control_for_the_new_one():
    quarantine = serving(FRESH)
    quarantine.opened(2, keeps_former=True)
    quarantine.ended(FRESH, RequestOutcome.SERVED, 3)
    assert quarantine._run.experiments.served == 0
