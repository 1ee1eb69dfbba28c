"""The standby and the spare, in the state machine."""

import pytest

from tests.policy.machine_run import TERM, UP, Run, of, only
from vguard.core.failure import Cause, Hang, Obstacle
from vguard.policy import events as e
from vguard.policy.state import Role, RunState

STANDBY, SPARE = {"standby": True}, {"spare_gpus": ("1",), "shield": True}
either = pytest.mark.parametrize("options", [STANDBY, SPARE], ids=["standby", "spare"])


def ready(**options):
    run = Run("--max-num-seqs", "64", **options)
    run.serve()
    run.prepare()
    return run


def sequences(launch):
    return launch.get("--max-num-seqs")


@pytest.mark.parametrize(("options", "asks"), [(STANDBY, True), ({}, False), ({**STANDBY, "mode": "observe"}, False)])
def test_the_next_start_is_prepared_only_once_vllm_serves(options, asks):
    run = Run(**options)
    run.start()
    assert not of(run.all, e.CheckRoom)
    assert bool(of(run.send(UP), e.CheckRoom)) == asks


def test_at_a_first_failure_the_standby_serves_as_it_is_and_the_next_gets_the_remedy():
    run = ready(**STANDBY)
    record = only(run.crash(Cause.SILENT_DEATH), e.RecordIncident)
    assert "the standby takes over as it is" in record.action
    assert sequences(run.serve()) == 64
    assert (len(of(run.all, e.Spawn)), run.state.degraded) == (1, ())
    assert not run.state.history.steps[0].proven
    assert "remedy applies from the next start" in run.state.reason
    assert sequences(run.prepare()) == 32


def test_a_start_that_lacked_the_remedy_earns_no_second_one():
    run = ready(**STANDBY)
    run.crash(Cause.SILENT_DEATH)
    run.serve()
    run.prepare()
    assert only(run.crash(Cause.SILENT_DEATH), e.RecordIncident).steps == ()
    assert (sequences(run.serve()), len(of(run.all, e.Spawn))) == (32, 1)


@pytest.mark.parametrize(("before", "cause"), [((), Cause.GPU_OOM), ((Cause.NONE,), Cause.SILENT_DEATH)])
def test_after_a_lack_of_memory_or_a_repeat_the_remedy_starts_cold(before, cause):
    run = ready(**STANDBY)
    for earlier in before:
        run.crash(earlier)
        run.serve()
        run.prepare()
    actions = run.crash(cause)
    assert "starts cold" in only(actions, e.RecordIncident).action
    assert of(actions, e.EndOther)
    assert run.start().changes
    assert len(of(run.all, e.Spawn)) == 2


def test_a_start_that_fails_after_its_release_is_tried_cold_for_free():
    run = ready(**STANDBY, max_restarts=1)
    run.crash()
    run.start()
    run.crash(Cause.INVALID_ARGS)
    run.serve()
    assert (run.state.spent, len(of(run.all, e.Spawn))) == (1, 2)


@either
def test_a_prepared_start_that_keeps_failing_backs_off_and_costs_nothing(options):
    run, pauses = Run(**options, max_restarts=1), []
    run.serve()
    for _ in range(12):
        run.begin_preparing()
        assert not of(run.crash_other(Cause.GPU_OOM), e.RecordIncident)
        pauses.append(run.state.preparation.due - run.now)
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]
    assert (run.state.public, run.state.spent, run.state.restarts, run.state.history.steps) == ("serving", 0, 0, ())
    assert not of(run.all, e.SendSignal)
    run.prepare()
    run.send(e.Tick(), after=600)
    run.crash_other()
    assert run.state.preparation.due - run.now == 1


@pytest.mark.parametrize(("is_lasting", "checks"), [(True, 1), (False, 21)])
def test_what_stands_in_the_way_is_said_once(is_lasting, checks):
    run = Run(**STANDBY)
    run.serve()
    for turn in range(20):
        run.send(e.RoomChecked(of(run.all, e.CheckRoom)[-1].start, f"obstacle {turn}", is_lasting))
        run.send(e.Tick(), after=5)
    assert len(of(run.all, e.CheckRoom)) == checks
    assert sum("obstacle" in say.text for say in of(run.all, e.Say)) == 1


def test_the_shield_switches_to_the_spare_before_the_diagnosis_and_the_freed_gpus_get_the_next():
    run = ready(**SPARE)
    kinds = [type(action) for action in run.send(e.Died("vLLM exited", 0)) if not isinstance(action, e.Say)]
    assert kinds == [e.HoldRequests, e.Swap, e.ForwardRequests, e.Diagnose]
    assert (run.state.public, run.state.running.launch.get("CUDA_VISIBLE_DEVICES")) == ("serving", "1")
    actions = run.other(run.diagnosed(Cause.SILENT_DEATH, "serving"))
    assert only(actions, e.RecordIncident).is_covered
    assert not of(actions, e.CheckRoom)
    assert not of(run.other(e.Cleared(), after=1), e.CheckRoom)
    launch = run.prepare()
    assert (launch.get("CUDA_VISIBLE_DEVICES"), sequences(launch)) == (None, 32)
    assert (run.state.other.role, run.state.spent, run.state.restarts) == (Role.READY, 1, 1)


def test_a_spare_that_would_run_out_of_memory_too_gives_way_to_the_remedy_with_a_drain():
    run = ready(**SPARE)
    run.crash(Cause.GPU_OOM)
    assert run.state.degraded == ()
    run.prepare()
    assert run.state.degraded
    assert (run.state.public, run.state.other.role) == ("serving", Role.DRAINING)
    assert of(run.other(e.Drained()), e.EndOther)


def test_a_second_failure_takes_the_spare_that_is_still_starting():
    run = ready(**SPARE)
    run.crash()
    run.begin_preparing()
    run.crash()
    run.serve()
    assert (len(of(run.all, e.Spawn)), run.state.on_spare_gpus, run.state.spent) == (1, False, 2)


def test_switches_spend_the_budget():
    run = ready(**SPARE, max_restarts=1)
    run.crash()
    run.prepare()
    assert of(run.crash(), e.EndOther)
    assert run.state.outcome == 75


def test_a_broken_gpu_is_no_reason_to_give_up_while_there_are_others():
    run = ready(**SPARE)
    for _ in range(2):
        run.crash(Cause.GPU_HARDWARE)
        run.prepare()
    assert run.state.public == "serving"
    run.other(e.Unusable("it is stopped"))
    run.other(e.Cleared())
    run.crash()
    side = run.state.on_spare_gpus
    run.send(e.Tick(), after=60)
    run.send(e.ReadinessChecked(Obstacle(Cause.GPU_HARDWARE, "GPU 0", 120)))
    run.start()
    assert run.state.running.on_spare_gpus != side


@pytest.mark.parametrize("hangs", [True, False])
def test_a_doubted_engine_loses_its_traffic_but_is_ended_only_on_proof(hangs):
    run = ready(**SPARE)
    assert only(run.send(e.Doubted("no answer")), e.ForwardRequests).keeps_former
    run.send(e.Tick(), after=3600)
    assert not of(run.all, e.EndOther) + of(run.all, e.Diagnose)
    if hangs:
        run.other(e.Died("vLLM hangs", hang=Hang("stuck")))
        assert of(run.other(run.diagnosed(Cause.HANG, "serving")), e.RecordIncident)
    else:
        run.other(e.Doubted(None))
    assert (run.state.other.role, run.state.spent) == ((Role.ENDING, 1) if hangs else (Role.READY, 0))


def test_without_a_ready_spare_a_doubt_changes_nothing():
    for run in (ready(**STANDBY), Run(**SPARE)):
        if run.state.run_state is RunState.WAITING:
            run.serve()
            run.begin_preparing()
        assert run.send(e.Doubted("no answer")) == []


@either
def test_a_reset_has_the_prepared_start_made_anew_and_a_stop_ends_it(options):
    run = ready(**options)
    run.crash(Cause.SILENT_DEATH)
    if options is STANDBY:
        run.serve()
    assert sequences(run.prepare()) == 32
    assert of(run.send(e.ResetAsked()), e.EndOther)
    run.other(e.Cleared())
    assert sequences(run.prepare()) == 64
    assert of(run.send(TERM), e.EndOther)


@either
def test_a_prepared_start_that_stayed_ready_and_then_served_ends_the_back_off(options):
    run = Run(**options)
    run.serve()
    for _ in range(5):
        run.begin_preparing()
        run.crash_other()
    run.prepare()
    run.send(e.Tick(), after=600)
    run.crash()
    if options is STANDBY:
        run.serve()
    run.begin_preparing()
    run.crash_other()
    assert run.state.preparation.due - run.now == 1
