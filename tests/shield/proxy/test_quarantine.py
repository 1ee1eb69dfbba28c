from hypothesis import given
from hypothesis import strategies as st

from vguard.releases.routes import COMPLETIONS
from vguard.shield.config import ShieldLimits
from vguard.shield.protocol.requests import ClientRequest, RequestKind
from vguard.shield.proxy.quarantine import MAX_BLAMED_IN_A_ROW, MAX_REFUNDS, MEMORY, STABLE, Quarantine, RequestOutcome


def job(name):
    return ClientRequest(RequestKind.INFERENCE, COMPLETIONS, f'{{"prompt": "{name}"}}'.encode())


class Court:
    """A quarantine with a made-up clock."""

    def __init__(self):
        self.quarantine, self.now, self.crashes = Quarantine(ShieldLimits()), 1000.0, 0
        self.quarantine.opened(self.now)

    def admit(self, *jobs):
        self.now += 0.01
        return list(self.quarantine.admit(jobs, self.now))

    def end(self, *jobs, outcome=RequestOutcome.SERVED):
        for each in jobs:
            self.quarantine.ended(each, outcome, self.now)

    def crash(self, *cut, traceback="T"):
        self.crashes += 1
        self.quarantine.closed(self.now)
        self.end(*cut, outcome=RequestOutcome.CUT)
        pin = self.quarantine.crashed(f"i{self.crashes}", traceback, self.now + 1)
        self.now += 300
        self.quarantine.opened(self.now)
        return pin

    def bans(self, each):
        return self.quarantine.is_banned(each, self.now)


def after_a_crash(traceback="T"):
    court, early, late = Court(), job("early"), job("late")
    court.admit(early)
    court.admit(late)
    assert court.crash(early, late, traceback=traceback) is None
    return court, early, late


def test_suspects_go_one_at_a_time_latest_first_and_new_requests_last():
    court, early, late = after_a_crash()
    new = job("new")
    assert court.admit(new, early, late) == [late]
    assert court.admit(new, early) == []
    court.end(late)
    assert court.admit(new, early) == [early]
    court.end(early)
    assert court.admit(new) == [new]


def test_the_same_traceback_alone_pins_both_crashes_and_frees_the_others():
    court, early, late = after_a_crash()
    court.admit(early, late)
    pin = court.crash(late)
    assert pin.incident_ids == ("i1", "i2")
    assert late.digest in pin.detail
    assert f"{len(late.body)} bytes" in pin.detail
    assert "late" not in pin.detail
    assert court.bans(job("late"))
    assert not court.bans(early)
    assert len(court.admit(early, job("new"))) == 2
    court.now += 3600
    assert not court.bans(late)


def test_another_traceback_proves_nothing():
    court, early, late = after_a_crash()
    court.admit(early, late)
    assert court.crash(late, traceback="other") is None
    assert not court.bans(late)


def test_without_a_traceback_it_takes_a_second_crash_and_then_two_alone():
    court, early, late = after_a_crash(traceback=None)
    assert court.admit(early, late) == [early, late]
    assert court.crash(early, late, traceback=None) is None
    (first,) = court.admit(early, late)
    assert court.crash(first, traceback=None) is None
    assert court.admit(early, late) == [first]
    assert court.crash(first, traceback=None).incident_ids == ("i1", "i2", "i3", "i4")


def test_three_kills_under_one_client_convict_nobody():
    court, only = Court(), job("only")
    for _ in range(3):
        assert court.admit(only) == [only]
        assert court.crash(only, traceback=None) is None


def test_a_silent_crash_casts_suspicion_only_soon_after_a_replay():
    for later, at_once in ((10, 1), (100, 2)):
        court, early, late = after_a_crash(traceback=None)
        court.end(*court.admit(early, late))
        court.now += later
        others = court.admit(job("c"), job("d"))
        court.crash(*others, traceback=None)
        assert len(court.admit(*others)) == at_once


def test_the_trial_lasts_sixty_seconds_in_all():
    court, early, late = after_a_crash()
    new, began = job("new"), court.now
    court.admit(early, late, new)
    court.now += 40
    court.end(late)
    assert court.admit(early, new) == [early]
    assert abs(court.quarantine.trial_ends_at - (began + 60)) < 0.1
    court.now += 19
    assert court.admit(new) == []
    court.now += 1
    assert court.admit(new) == [new]
    assert court.quarantine.trial_ends_at is None
    assert court.crash(early, new) is None


def test_a_retry_of_a_suspect_waits_until_it_can_run_alone():
    court, _, _ = after_a_crash()
    (other,) = court.admit(job("other"))
    court.now += 100
    retry = job("late")
    assert court.admit(retry) == []
    court.end(other)
    assert court.admit(job("more"), retry) == [retry]
    assert court.crash(retry).incident_ids == ("i1", "i2")


def test_a_suspect_that_stays_away_is_forgotten():
    court, _, late = after_a_crash()
    court.now += MEMORY
    assert len(court.admit(late, job("new"))) == 2


def test_nobody_is_blamed_for_a_request_whose_client_has_just_left():
    court, early, late = after_a_crash()
    court.admit(early, late)
    court.end(late, outcome=RequestOutcome.LEFT)
    assert court.admit(early) == [early]
    assert court.crash(early) is None


def test_a_request_that_was_not_kept_is_company_too():
    court, _, late = after_a_crash()
    large = ClientRequest(RequestKind.INFERENCE, COMPLETIONS, None)
    court.admit(large)
    assert court.admit(late) == []
    court.now += 61
    assert court.admit(late) == [late]
    assert court.crash(late, large) is None


def test_an_engine_that_dies_of_every_request_is_not_excused_for_ever():
    court, pins = Court(), []

    def kill_twice(name):
        court.crash(*court.admit(job(name)))
        pins.append(court.crash(*court.admit(job(name))))

    for number in range(MAX_BLAMED_IN_A_ROW + 1):
        kill_twice(number)
    assert [pin is not None for pin in pins] == [True] * MAX_BLAMED_IN_A_ROW + [False]
    assert not court.quarantine.banned
    court.end(*court.admit(job("fine")))
    kill_twice("again")
    assert court.bans(job("again"))


def test_many_poisons_are_all_quarantined_but_only_a_few_are_excused_until_a_stable_period():
    court = Court()

    def is_excused(name):
        court.end(*court.admit(job("fine")))
        court.crash(*court.admit(job(name)))
        pin = court.crash(*court.admit(job(name)))
        assert court.bans(job(name))
        return bool(pin.incident_ids)

    assert [is_excused(number) for number in range(MAX_REFUNDS + 2)] == [True] * MAX_REFUNDS + [False] * 2
    court.now += STABLE
    assert is_excused("later")


@given(st.lists(st.sampled_from("abcdeP"), min_size=1, max_size=30), st.randoms())
def test_poison_crashes_the_engine_at_most_twice_and_all_else_is_served(names, random):
    court, waiting, flying, served = Court(), [], [], 0
    arrivals = [job(name) for name in names]
    poison = job("P").digest
    for _ in range(2000):
        if arrivals and random.random() < 0.6:
            waiting.append(arrivals.pop())
        waiting = [each for each in waiting if not court.bans(each)]
        flying += court.admit(*waiting)
        waiting = [each for each in waiting if each not in flying]
        if not flying or random.random() < 0.5:
            if not flying and not waiting:
                waiting, arrivals = arrivals, []
                if not waiting:
                    break
            if not flying:
                continue
        if any(each.digest == poison for each in flying):
            court.crash(*flying)
            waiting, flying = waiting + flying, []
        else:
            court.end(flying.pop(random.randrange(len(flying))))
            served += 1
    assert served == len(names) - names.count("P")
    assert court.crashes == (2 if "P" in names else 0)
