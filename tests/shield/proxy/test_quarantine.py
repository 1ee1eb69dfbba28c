import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.core.failure import Cause, Diagnosis, Hint
from vguard.releases.routes import CHAT, COMPLETIONS, TRANSCRIPTIONS
from vguard.shield.config import ShieldLimits
from vguard.shield.handle import crash_for_requests
from vguard.shield.protocol.requests import ClientRequest, RequestKind
from vguard.shield.proxy.experiments import ControlRequest
from vguard.shield.proxy.quarantine import (
    MAX_BLAMED_IN_A_ROW,
    MAX_REFUNDS,
    STABLE_SECONDS,
    SUSPECT_SECONDS,
    Quarantine,
    RequestOutcome,
)


def request(name, route=COMPLETIONS, **fields):
    return ClientRequest(RequestKind.INFERENCE, route, json.dumps({"prompt": str(name), **fields}).encode())


def harmless(count, **fields):
    return [request(f"fine {number}", **fields) for number in range(count)]


def has_poison(body):
    return "POISON" in body["prompt"]


def has_min_tokens(body):
    return bool(body.get("min_tokens"))


class Scenario:
    """A quarantine with a made-up clock."""

    def __init__(self, cause=Cause.ENGINE_BUG):
        self.quarantine, self.now, self.cause = Quarantine(ShieldLimits()), 1000.0, cause
        self.crashes, self.blames, self.served, self.served_since_start = 0, [], [], 0
        self.quarantine.opened(self.now)

    def admit(self, *jobs):
        self.now += 0.01
        return list(self.quarantine.admit(jobs, self.now))

    def end(self, *jobs, outcome=RequestOutcome.SERVED):
        for each in jobs:
            self.quarantine.ended(each, outcome, self.now)

    def crash(self, *cut, traceback="T", reopen=True):
        self.crashes, self.served_since_start = self.crashes + 1, 0
        self.quarantine.closed(self.now)
        self.end(*cut, outcome=RequestOutcome.CUT)
        diagnosis = Diagnosis(self.cause, "serving", "", traceback_id=traceback)
        blame = self.quarantine.crashed(crash_for_requests(diagnosis, f"i{self.crashes}"), self.now + 1)
        self.blames += [blame] if blame and "quarantined" in blame.detail else []
        self.now += 100
        if reopen:
            self.quarantine.opened(self.now)
        return blame

    def bans(self, each):
        return self.quarantine.ban_on(each, self.now) is not None

    def play(self, requests, crashes_on):
        """Until each is served or refused, by an engine that answers in turn. Returns those refused."""
        waiting, refused = list(requests), []
        while True:
            refused += [each for each in waiting if self.bans(each)]
            if not (waiting := [each for each in waiting if each not in refused]):
                return refused
            flying = self.admit(*waiting)
            assert flying and self.crashes < 30
            waiting = [each for each in waiting if each not in flying]
            while flying and not any(crashes_on(json.loads(each.body)) for each in flying):
                self.end(done := flying.pop(0))
                self.served_since_start += 1
                self.served += [] if isinstance(done, ControlRequest) else [done]
            if flying:
                self.crash(*flying, reopen=False)
                waiting += [each for each in flying if not isinstance(each, ControlRequest)]
                refused += [each for each in waiting if self.quarantine.has_given_up_on(each, self.now)]
                self.quarantine.opened(self.now)


def after_a_crash(cause=Cause.ENGINE_BUG):
    scenario, early, late = Scenario(cause), request("early"), request("late")
    scenario.admit(early)
    scenario.admit(late)
    assert scenario.crash(early, late) is None
    return scenario, early, late


# The trial


def test_suspects_go_one_at_a_time_latest_first_and_new_requests_last():
    scenario, early, late = after_a_crash()
    new = request("new")
    assert scenario.admit(new, early, late) == [late]
    assert (scenario.admit(new, early), scenario.quarantine.isolating) == ([], 2)
    scenario.end(late)
    assert scenario.admit(new, early) == [early]
    scenario.end(early)
    assert (scenario.admit(new), scenario.quarantine.isolating) == ([new], 0)


def test_a_suspect_without_output_goes_before_later_ones_that_had_some():
    scenario, (mute, talking) = Scenario(), harmless(2)
    scenario.admit(mute)
    scenario.admit(talking)
    talking.had_output = True
    scenario.crash(mute, talking)
    assert scenario.admit(mute, talking) == [mute]


def test_others_wait_ten_seconds_in_all_and_longer_only_if_the_crash_repeats():
    scenario, early, late = after_a_crash()
    for seconds in (10, 20, 40, 40):
        new = request(f"new {scenario.crashes}")
        new.had_output = True
        flying = scenario.admit(early, late, new)
        scenario.now += seconds - 0.5
        waiting = [each for each in (early, late, new) if each not in flying]
        assert scenario.admit(*waiting) == []
        scenario.now += 0.5
        assert (scenario.admit(*waiting), scenario.quarantine.trial_ends_at) == (waiting, None)
        scenario.end(new)
        assert scenario.crash(early, late) is None


def test_a_crash_of_another_kind_does_not_lengthen_the_wait():
    scenario, early, late = after_a_crash()
    scenario.crash(*scenario.admit(early, late), traceback="other")
    scenario.admit(early, late)
    assert scenario.quarantine.trial_ends_at == pytest.approx(scenario.now + 10)


def test_a_suspect_that_used_up_one_trial_goes_last_in_the_next():
    scenario, early, late = after_a_crash()
    assert scenario.admit(early, late) == [late]
    scenario.now += 11
    assert scenario.admit(early) == [early]
    scenario.crash(early, late)
    assert scenario.admit(late, early) == [early]


def test_a_retry_of_a_suspect_waits_until_it_can_run_alone():
    scenario, _, _ = after_a_crash()
    (other,) = scenario.admit(request("other"))
    scenario.now += 100
    retry = request("late")
    assert scenario.admit(retry) == []
    scenario.end(other)
    assert scenario.admit(request("more"), retry) == [retry]
    assert scenario.crash(retry).is_first_lead


def test_a_suspect_that_stays_away_is_forgotten():
    scenario, _, late = after_a_crash()
    scenario.now += SUSPECT_SECONDS
    assert len(scenario.admit(late, request("new"))) == 2


def test_a_request_whose_client_has_just_left_is_company():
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
    scenario.now += 11
    assert scenario.admit(late) == [late]
    assert scenario.crash(late, large) is None


@pytest.mark.parametrize("cause", [Cause.GPU_OOM, Cause.HOST_OOM, Cause.WORKER_TIMEOUT, Cause.SILENT_DEATH, Cause.HANG])
def test_some_causes_make_suspects_only_of_those_present_twice(cause):
    scenario, early, late = after_a_crash(cause)
    new = request("new")
    assert scenario.admit(early, late, new) == [early, late, new]
    scenario.end(late)
    scenario.crash(early, new)
    assert (scenario.admit(new, early), scenario.quarantine.isolating) == ([early], 1)


@pytest.mark.parametrize(
    "diagnosis",
    [
        Diagnosis(Cause.GPU_HARDWARE, "serving", "", traceback_id="T"),
        Diagnosis(Cause.CORRUPT_OUTPUT, "serving", ""),
        Diagnosis(Cause.NCCL_ERROR, "serving", "", hints=frozenset({Hint.PEER_LOST}), traceback_id="T"),
        Diagnosis(Cause.ENGINE_BUG, "startup", "", traceback_id="T"),
    ],
)
def test_some_crashes_are_never_a_requests_doing(diagnosis):
    assert crash_for_requests(diagnosis, "i1") is None


# Blaming one request


@pytest.mark.parametrize("company", [0, 1, 50])
@pytest.mark.parametrize(("cause", "crashes"), [(Cause.ENGINE_BUG, 3), (Cause.GPU_OOM, 4), (Cause.SILENT_DEATH, 4)])
def test_one_poisonous_request_is_blamed_for_all_its_crashes(cause, crashes, company):
    scenario, poison = Scenario(cause), request("POISON", top_k=77, user="secret")
    assert scenario.play([poison, *harmless(company, top_k=77)], has_poison) == [poison]
    (blame,) = scenario.blames
    assert blame.incident_ids == tuple(f"i{number + 1}" for number in range(crashes))
    assert f"{COMPLETIONS} with `top_k` (sha256 {poison.digest}, {len(poison.body)} bytes)" in blame.detail
    assert not scenario.bans(request("another", top_k=77))
    assert len(scenario.admit(*harmless(2))) == 2
    scenario.now += 3600
    assert not scenario.bans(poison)


def test_another_traceback_proves_nothing():
    scenario, _, late = after_a_crash()
    scenario.crash(*scenario.admit(late))
    scenario.end(*scenario.admit(late))  # the control
    scenario.crash(*scenario.admit(late), traceback="other")
    assert not scenario.bans(late)


@pytest.mark.parametrize("clients", [1, 2, 50])
@pytest.mark.parametrize("cause", [Cause.ENGINE_BUG, Cause.GPU_OOM, Cause.SILENT_DEATH])
@pytest.mark.parametrize("failures", [1, 2, 3, 5])
def test_while_every_request_crashes_the_engine_nobody_is_blamed(failures, cause, clients):
    scenario = Scenario(cause)
    assert scenario.play(harmless(clients, temperature=0.5), lambda _: scenario.crashes < failures) == []
    assert (scenario.crashes, scenario.blames) == (failures, [])


@pytest.mark.parametrize("position", range(6))
@pytest.mark.parametrize("cause", [Cause.ENGINE_BUG, Cause.GPU_OOM])
def test_an_engine_that_fails_at_its_nth_request_convicts_nobody(cause, position):
    scenario = Scenario(cause)
    scenario.play(harmless(50), lambda _: scenario.crashes < 5 and scenario.served_since_start == position)
    assert (len(scenario.served), scenario.blames) == (50, [])


def test_without_any_control_a_request_is_not_blamed_and_not_replayed_for_ever():
    scenario, odd = Scenario(), ClientRequest(RequestKind.INFERENCE, TRANSCRIPTIONS, b'{"file": "POISON"}')
    assert scenario.play([odd], lambda _: True) == [odd]
    assert (scenario.crashes, scenario.bans(odd)) == (4, False)
    assert not scenario.quarantine.has_given_up_on(odd, scenario.now)


def test_an_engine_that_serves_only_the_tiny_control_is_not_excused_for_ever():
    scenario = Scenario()
    for number in range(MAX_BLAMED_IN_A_ROW + 1):
        limit = scenario.crashes + 3
        scenario.play(
            [request(f"POISON {number}")], lambda body, limit=limit: has_poison(body) and scenario.crashes < limit
        )
    assert (len(scenario.blames), scenario.quarantine.bans) == (MAX_BLAMED_IN_A_ROW, ())
    scenario.play([request("fine"), request("POISON again")], has_poison)
    assert scenario.bans(request("POISON again"))


def test_many_poisons_are_all_quarantined_but_only_a_few_are_excused_until_a_stable_period():
    scenario = Scenario()

    def is_excused(name):
        scenario.play([request("fine"), request(f"POISON {name}")], has_poison)
        assert scenario.bans(request(f"POISON {name}"))
        return bool(scenario.blames[-1].incident_ids)

    assert [is_excused(number) for number in range(MAX_REFUNDS + 2)] == [True] * MAX_REFUNDS + [False] * 2
    scenario.now += STABLE_SECONDS
    assert is_excused("later")


def test_a_reset_lifts_bans_and_suspicion():
    scenario, poison = Scenario(), request("POISON")
    scenario.play([poison], has_poison)
    scenario.crash(*scenario.admit(*harmless(2)))
    scenario.quarantine.reset()
    assert not scenario.bans(poison)
    assert len(scenario.admit(poison, *harmless(2))) == 3


# Blaming fields


@pytest.mark.parametrize("company", [0, 12])
def test_a_field_that_many_requests_share_is_blamed_after_three_crashes(company):
    scenario = Scenario()
    poisons = [request(number, min_tokens=number + 3, temperature=0.5) for number in range(10)]
    assert set(scenario.play([*harmless(company, temperature=0.5), *poisons], has_min_tokens)) == set(poisons)
    (blame,) = scenario.blames
    assert blame.incident_ids == ("i1", "i2", "i3")
    names = "`min_tokens`" if company else "`min_tokens`, `temperature`"
    assert blame.detail == f"caused by requests to {COMPLETIONS} with {names}, quarantined for 60 min"
    assert scenario.bans(request("new", min_tokens=99, temperature=0.5))
    assert not scenario.bans(request("new", min_tokens=0, temperature=0.5))


def test_other_fields_that_some_of_those_requests_have_do_not_narrow_the_ban():
    scenario, extras = Scenario(), [{"top_p": 0.9, "seed": 1}, {"top_p": 0.9}, {"seed": 1}, {}]
    poisons = [request(number, min_tokens=5, **fields) for number, fields in enumerate(extras * 2)]
    assert set(scenario.play([request("fine", seed=1), request("ok"), *poisons], has_min_tokens)) == set(poisons)
    assert scenario.crashes == 3


def test_if_only_one_value_crashes_only_that_value_is_refused():
    scenario, poisons = Scenario(), [request(number, top_k=10**12) for number in range(5)]
    refused = scenario.play([*poisons, *harmless(5, top_k=40)], lambda body: body.get("top_k", 0) > 1000)
    assert (set(refused), scenario.crashes) == (set(poisons), 3)
    assert not scenario.bans(request("new", top_k=41))


def test_a_field_is_blamed_on_both_routes_where_it_was_seen():
    scenario = Scenario()
    poisons = [request(number, route, min_tokens=5) for number in range(3) for route in (COMPLETIONS, CHAT)]
    assert (len(scenario.play(poisons, has_min_tokens)), scenario.crashes) == (6, 3)


def test_a_field_is_found_when_its_requests_come_one_after_another():
    scenario = Scenario()
    for number in range(10):
        scenario.play([request(number, min_tokens=5), request("fine")], has_min_tokens)
    assert (scenario.crashes, len(scenario.served)) == (5, 10)


def test_a_field_that_poisonous_prompts_happen_to_share_is_not_blamed():
    scenario, poisons = Scenario(), [request(f"POISON {number}", temperature=0.7) for number in range(2)]
    assert set(scenario.play([*poisons, *harmless(3)], has_poison)) == set(poisons)
    assert not scenario.bans(request("fine", temperature=0.7))


def test_a_field_name_that_is_not_plain_is_never_shown():
    assert list(request("a", **{"\x1b[2J": 1, "sk-Secret": 1, "top_p": 0.5, "echo": False}).fields) == ["top_p"]


OPTIONS = st.fixed_dictionaries({}, optional={name: st.integers(0, 2) for name in ("seed", "top_k", "temperature")})


@given(
    st.lists(st.tuples(st.booleans(), OPTIONS), min_size=1, max_size=12),
    st.sampled_from([Cause.ENGINE_BUG, Cause.GPU_OOM]),
    st.booleans(),
)
def test_whatever_the_mix_every_harmless_request_is_served(kinds, cause, by_field):
    bad = [number for number, (is_bad, _) in enumerate(kinds) if is_bad][: None if by_field else 2]
    requests = [
        request(f"POISON {number}", min_tokens=number + 1, **options) if number in bad else request(number, **options)
        for number, (_, options) in enumerate(kinds)
    ]
    scenario = Scenario(cause)
    refused = scenario.play(requests, has_min_tokens if by_field else has_poison)
    assert set(refused) == {requests[number] for number in bad}
    assert len(scenario.served) == len(kinds) - len(bad)
    assert scenario.crashes <= 4 * len(bad)
