"""Reloads and drains, in the state machine."""

import signal

import pytest

from tests.policy.machine_run import NO_ROOM, PORT, TERM, UP, Run, of, only
from vguard.core.failure import Cause
from vguard.policy import events as e
from vguard.policy.state import Role, RunState

SPARE = {"spare_gpus": ("1",), "shield": True}


def degraded(**options):
    run = Run(**options)
    run.serve()
    run.crash(Cause.GPU_OOM)
    run.serve()
    return run


def until_cold_start(run):
    run.send(e.RoomChecked(of(run.all, e.CheckRoom)[-1].start, "hooks are off", is_lasting=True))
    run.send(e.Drained())
    run.send(e.Cleared())


def test_the_new_launch_is_parked_before_the_old_one_drains():
    run = degraded(shield=True)
    run.send(run.reload("new"))
    run.begin_preparing()
    assert run.state.public == "serving"
    assert not of(run.all, e.HoldNewRequests)
    assert of(run.other(e.Prepared()), e.HoldNewRequests)
    assert not of(run.send(e.Tick(), after=14.9), e.SendSignal)
    assert [type(action) for action in run.send(e.Drained())] == [e.HoldRequests, e.SendSignal, e.AwaitEnd]
    run.send(e.Cleared())
    launch = run.serve()
    assert (launch.get("--model"), launch.changes, len(of(run.all, e.Spawn))) == ("new", (), 2)
    assert only(run.all, e.ReloadEnded).status == 0
    assert not any("standby" in say.text for say in of(run.all, e.Say))
    run.crash()
    assert run.start().get("--model") == "new"


def test_with_a_spare_no_request_is_ever_held():
    run = Run(**SPARE)
    run.serve()
    run.prepare()
    assert of(run.send(run.reload("new")), e.EndOther)
    run.other(e.Cleared())
    run.prepare()
    assert only(run.all, e.ReloadEnded).status == 0
    assert (run.state.asked.base.get("--model"), run.state.other.role) == ("new", Role.DRAINING)
    assert not of(run.send(e.Tick(), after=14.9), e.EndOther)
    assert of(run.send(e.Tick(), after=0.2), e.EndOther)
    assert not of(run.all, e.HoldRequests) + of(run.all, e.HoldNewRequests)


@pytest.mark.parametrize("options", [{"shield": True}, SPARE])
def test_a_launch_that_fails_beside_the_old_one_leaves_that_alone(options):
    run = Run(**options)
    run.serve()
    run.send(run.reload("new"))
    run.begin_preparing()
    actions = run.crash_other(Cause.INVALID_ARGS)
    answer = only(actions, e.ReloadEnded)
    assert (answer.status, "invalid_args" in answer.text, only(actions, e.RecordIncident).is_covered) == (
        75,
        True,
        True,
    )
    assert (run.state.public, run.state.asked.number, run.state.spent) == ("serving", 0, 0)
    assert not of(run.all, e.SendSignal)


@pytest.mark.parametrize("failure", ["crash", "obstacle", "spawn"])
def test_the_last_good_launch_comes_back_with_its_remedies_before_the_answer(failure):
    run = degraded(max_restarts=1)
    remedies = run.state.degraded
    run.send(run.reload("new"))
    until_cold_start(run)
    if failure == "obstacle":
        run.send(e.ReadinessChecked(PORT))
        run.send(e.ReadinessChecked(PORT), after=120)
    else:
        assert run.start().get("--model") == "new"
        run.crash(Cause.KV_CACHE_TOO_SMALL) if failure == "crash" else run.send(NO_ROOM)
    assert (run.state.due, of(run.all, e.ReloadEnded)) == (run.now, [])
    launch = run.serve()
    assert (launch.get("--model"), launch.changes, run.state.spent) == ("m", remedies, 1)
    assert only(run.all, e.ReloadEnded).status == 75


def test_a_second_reload_replaces_a_first_that_is_still_starting():
    run = degraded()
    run.send(run.reload("first"))
    until_cold_start(run)
    run.start()
    actions = run.send(run.reload("second"))
    assert (only(actions, e.ReloadEnded).number, len(of(actions, e.SendSignal))) == (1, 1)
    run.send(e.Cleared())
    assert run.start().get("--model") == "second"
    run.crash(Cause.INVALID_ARGS)
    assert run.serve().get("--model") == "m"


def test_a_crash_while_the_reload_is_prepared_leads_straight_to_it_even_with_no_restart_left():
    run = Run(shield=True, max_restarts=0)
    run.serve()
    run.send(run.reload("new"))
    run.begin_preparing()
    run.crash()
    assert (run.serve().get("--model"), len(of(run.all, e.Spawn))) == ("new", 1)


@pytest.mark.parametrize(("is_unchanged", "spawns"), [(True, 1), (False, 2)])
def test_a_restart_drains_at_once_and_takes_the_standby_if_that_is_current(is_unchanged, spawns):
    run = Run(shield=True, standby=True)
    run.serve()
    run.prepare()
    assert of(run.send(run.restart(is_unchanged)), e.HoldNewRequests)
    run.send(e.Drained())
    run.send(e.Cleared())
    run.serve()
    assert (len(of(run.all, e.Spawn)), only(run.all, e.ReloadEnded).status) == (spawns, 0)


@pytest.mark.parametrize(("limit", "drain"), [(25, 15), (12, 7), (4, 2)])
def test_the_drain_of_a_stop_is_part_of_its_time(limit, drain):
    run = Run(shield=True, stop_timeout=limit)
    run.serve()
    assert of(run.send(TERM), e.TurnRequestsAway)
    assert not of(run.send(e.Tick(), after=drain - 0.5), e.SendSignal)
    assert only(run.send(e.Tick(), after=0.5), e.AwaitEnd).timeout == limit - drain
    while run.now < limit - 0.5:
        assert e.SendSignal(signal.SIGKILL, everyone=True) not in run.send(e.Tick(), after=0.5)
    assert e.SendSignal(signal.SIGKILL, everyone=True) in run.send(e.Tick(), after=0.5)


@pytest.mark.parametrize(("again", "kills"), [(TERM, True), (e.StopAsked(None), False)])
def test_only_a_second_signal_cuts_a_drain_short(again, kills):
    run = Run(shield=True)
    run.serve()
    run.send(TERM)
    assert (e.SendSignal(signal.SIGKILL, everyone=True) in run.send(again)) == kills


def test_a_stop_answers_the_reload_that_it_cuts_short():
    run = Run(shield=True)
    run.serve()
    run.send(run.reload("new"))
    run.begin_preparing()
    actions = run.send(TERM)
    assert (only(actions, e.ReloadEnded).status, len(of(actions, e.EndOther))) == (75, 1)
    run.other(UP)
    run.send(e.Drained())
    run.send(e.Cleared())
    assert (run.state.run_state, run.state.outcome) == (RunState.ENDED, 0)
