from hypothesis import given
from hypothesis import strategies as st

from vguard.releases.routes import COMPLETIONS
from vguard.shield.config import ShieldLimits
from vguard.shield.protocol.requests import ClientRequest, RequestKind
from vguard.shield.proxy.quarantine import (
    MAX_BLAMED_IN_A_ROW,
    MAX_REFUNDS,
    STABLE_SECONDS,
    SUSPECT_SECONDS,
    Quarantine,
    RequestOutcome,
)


def request(name):
    return ClientRequest(RequestKind.INFERENCE, COMPLETIONS, f'{{"prompt": "{name}"}}'.encode())


class Scenario:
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
        blame = self.quarantine.crashed(f"i{self.crashes}", traceback, self.now + 1)
        self.now += 300
        self.quarantine.opened(self.now)
        return blame

    def bans(self, each):
        return self.quarantine.is_banned(each, self.now)


def after_a_crash(traceback="T"):
    scenario, early, late = Scenario(), request("early"), request("late")
    scenario.admit(early)
    scenario.admit(late)
    assert scenario.crash(early, late, traceback=traceback) is None
    return scenario, early, late


def test_suspects_go_one_at_a_time_latest_first_and_new_requests_last():
    scenario, early, late = after_a_crash()
    new = request("new")
    assert scenario.admit(new, early, late) == [late]
    assert scenario.admit(new, early) == []
    scenario.end(late)
    assert scenario.admit(new, early) == [early]
    scenario.end(early)
    assert scenario.admit(new) == [new]


def test_the_same_traceback_alone_is_blamed_for_both_crashes_and_frees_the_others():
    scenario, early, late = after_a_crash()
    scenario.admit(early, late)
    blame = scenario.crash(late)
    assert blame.incident_ids == ("i1", "i2")
    assert late.digest in blame.detail
    assert f"{len(late.body)} bytes" in blame.detail
    assert "late" not in blame.detail
    assert scenario.bans(request("late"))
    assert not scenario.bans(early)
    assert len(scenario.admit(early, request("new"))) == 2
    scenario.now += 3600
    assert not scenario.bans(late)


def test_another_traceback_proves_nothing():
    scenario, early, late = after_a_crash()
    scenario.admit(early, late)
    assert scenario.crash(late, traceback="other") is None
    assert not scenario.bans(late)


def test_without_a_traceback_it_takes_a_second_crash_and_then_two_alone():
    scenario, early, late = after_a_crash(traceback=None)
    assert scenario.admit(early, late) == [early, late]
    assert scenario.crash(early, late, traceback=None) is None
    (first,) = scenario.admit(early, late)
    assert scenario.crash(first, traceback=None) is None
    assert scenario.admit(early, late) == [first]
    assert scenario.crash(first, traceback=None).incident_ids == ("i1", "i2", "i3", "i4")


def test_three_kills_under_one_client_convict_nobody():
    scenario, only = Scenario(), request("only")
    for _ in range(3):
        assert scenario.admit(only) == [only]
        assert scenario.crash(only, traceback=None) is None


def test_a_silent_crash_casts_suspicion_only_soon_after_a_replay():
    for later, at_once in ((10, 1), (100, 2)):
        scenario, early, late = after_a_crash(traceback=None)
        scenario.end(*scenario.admit(early, late))
        scenario.now += later
        others = scenario.admit(request("c"), request("d"))
        scenario.crash(*others, traceback=None)
        assert len(scenario.admit(*others)) == at_once


def test_the_trial_lasts_sixty_seconds_in_all():
    scenario, early, late = after_a_crash()
    new, began = request("new"), scenario.now
    scenario.admit(early, late, new)
    scenario.now += 40
    scenario.end(late)
    assert scenario.admit(early, new) == [early]
    assert abs(scenario.quarantine.trial_ends_at - (began + 60)) < 0.1
    scenario.now += 19
    assert scenario.admit(new) == []
    scenario.now += 1
    assert scenario.admit(new) == [new]
    assert scenario.quarantine.trial_ends_at is None
    assert scenario.crash(early, new) is None


def test_a_retry_of_a_suspect_waits_until_it_can_run_alone():
    scenario, _, _ = after_a_crash()
    (other,) = scenario.admit(request("other"))
    scenario.now += 100
    retry = request("late")
    assert scenario.admit(retry) == []
    scenario.end(other)
    assert scenario.admit(request("more"), retry) == [retry]
    assert scenario.crash(retry).incident_ids == ("i1", "i2")


def test_a_suspect_that_stays_away_is_forgotten():
    scenario, _, late = after_a_crash()
    scenario.now += SUSPECT_SECONDS
    assert len(scenario.admit(late, request("new"))) == 2


def test_nobody_is_blamed_for_a_request_whose_client_has_just_left():
    scenario, early, late = after_a_crash()
    scenario.admit(early, late)
    scenario.end(late, outcome=RequestOutcome.LEFT)
    assert scenario.admit(early) == [early]
    assert scenario.crash(early) is None


def test_a_request_that_was_not_kept_is_company_too():
    scenario, _, late = after_a_crash()
    large = ClientRequest(RequestKind.INFERENCE, COMPLETIONS, None)
    scenario.admit(large)
    assert scenario.admit(late) == []
    scenario.now += 61
    assert scenario.admit(late) == [late]
    assert scenario.crash(late, large) is None


def test_an_engine_that_dies_of_every_request_is_not_excused_for_ever():
    scenario, blames = Scenario(), []

    def kill_twice(name):
        scenario.crash(*scenario.admit(request(name)))
        blames.append(scenario.crash(*scenario.admit(request(name))))

    for number in range(MAX_BLAMED_IN_A_ROW + 1):
        kill_twice(number)
    assert [blame is not None for blame in blames] == [True] * MAX_BLAMED_IN_A_ROW + [False]
    assert not scenario.quarantine.banned
    scenario.end(*scenario.admit(request("fine")))
    kill_twice("again")
    assert scenario.bans(request("again"))


def test_many_poisons_are_all_quarantined_but_only_a_few_are_excused_until_a_stable_period():
    scenario = Scenario()

    def is_excused(name):
        scenario.end(*scenario.admit(request("fine")))
        scenario.crash(*scenario.admit(request(name)))
        blame = scenario.crash(*scenario.admit(request(name)))
        assert scenario.bans(request(name))
        return bool(blame.incident_ids)

    assert [is_excused(number) for number in range(MAX_REFUNDS + 2)] == [True] * MAX_REFUNDS + [False] * 2
    scenario.now += STABLE_SECONDS
    assert is_excused("later")


@given(st.lists(st.sampled_from("abcdeP"), min_size=1, max_size=30), st.randoms())
def test_poison_crashes_the_engine_at_most_twice_and_all_else_is_served(names, random):
    scenario, waiting, flying, served = Scenario(), [], [], 0
    arrivals = [request(name) for name in names]
    poison = request("P").digest
    for _ in range(2000):
        if arrivals and random.random() < 0.6:
            waiting.append(arrivals.pop())
        waiting = [each for each in waiting if not scenario.bans(each)]
        flying += scenario.admit(*waiting)
        waiting = [each for each in waiting if each not in flying]
        if not flying or random.random() < 0.5:
            if not flying and not waiting:
                waiting, arrivals = arrivals, []
                if not waiting:
                    break
            if not flying:
                continue
        if any(each.digest == poison for each in flying):
            scenario.crash(*flying)
            waiting, flying = waiting + flying, []
        else:
            scenario.end(flying.pop(random.randrange(len(flying))))
            served += 1
    assert served == len(names) - names.count("P")
    assert scenario.crashes == (2 if "P" in names else 0)
