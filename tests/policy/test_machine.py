"""The state machine, with values and a made-up clock."""

import signal
from dataclasses import replace

import pytest

from tests.policy.machine_run import NO_ROOM, PORT, TERM, Run, of, only
from vguard.core.facts import Facts
from vguard.core.failure import Cause, Obstacle
from vguard.policy import events as e
from vguard.policy.machine.steps import back_off
from vguard.policy.machine.stopping import stop_schedule
from vguard.policy.state import RunState
from vguard.supervisor.clock import WatchClock


def test_the_first_restart_is_immediate_and_later_ones_back_off_to_a_minute():
    run, pauses = Run(max_restarts=20), []
    for _ in range(9):
        run.serve()
        run.crash()
        pauses.append(run.state.due - run.now)
    assert pauses == [0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert back_off(10**6) == 60
    assert run.send(e.Tick(), after=59.9) == []


def test_the_budget_ends_it_with_75_and_stable_serving_refills_it():
    run = Run(max_restarts=1)
    run.serve()
    run.crash()
    run.serve()
    run.crash(after=600)
    assert (run.state.run_state, run.state.due) == (RunState.WAITING, run.now)
    run.serve()
    run.crash(after=599)
    assert (run.state.public, run.state.outcome, run.state.restarts) == ("failed", 75, 2)


def test_without_restarts_the_remedy_is_still_saved():
    run = Run(max_restarts=0)
    run.serve()
    assert only(run.crash(Cause.GPU_OOM), e.SaveHistory).history.degraded
    assert run.state.outcome == 75


def test_a_hopeless_launch_is_78_unless_it_has_served():
    fresh, proven = Run(), Run()
    proven.serve()
    proven.crash()
    for run in (fresh, proven):
        run.start()
        run.crash(Cause.INVALID_ARGS)
    assert (fresh.state.outcome, proven.state.outcome) == (78, None)
    proven.start()
    proven.crash(Cause.INVALID_ARGS)
    assert proven.state.outcome == 75


def test_waiting_spends_no_budget():
    run = Run(max_restarts=1)
    for _ in range(3):
        run.start()
        run.crash(Cause.RAY_CLUSTER)
    assert (run.state.run_state, run.state.spent) == (RunState.WAITING, 0)


@pytest.mark.parametrize(("certain", "step"), [(True, RunState.ENDED), (False, RunState.STARTING)])
def test_a_wait_is_announced_and_bounded(certain, step):
    run, obstacle = Run(), Obstacle(Cause.PORT_IN_USE, "port 8000", 120, certain=certain)
    lines = [line.text for _ in range(120) for line in of(run.send(e.ReadinessChecked(obstacle), after=1), e.Say)]
    assert lines[0] == "waiting for port 8000; up to 2 min more"
    assert (len(lines), run.state.public) == (4, "starting")
    run.send(e.ReadinessChecked(obstacle), after=1)
    assert (run.state.run_state, run.state.outcome) == (step, 75 if certain else None)


def test_a_short_wait_after_a_long_one_gets_its_own_time():
    run = Run()
    run.send(e.ReadinessChecked(Obstacle(Cause.RAY_CLUSTER, "the cluster", 1800)))
    run.send(e.ReadinessChecked(PORT), after=900)
    run.send(e.ReadinessChecked(PORT), after=119)
    assert run.state.run_state is RunState.WAITING


def test_obstacles_that_take_turns_do_not_wait_for_ever():
    run = Run()
    for _ in range(70):
        run.send(e.ReadinessChecked(PORT), after=1)
        run.send(e.ReadinessChecked(Obstacle(Cause.GPU_BUSY, "GPU 0", 120)), after=1)
    assert run.state.outcome == 75


MISSING = e.SpawnFailed("cannot run vllm: No such file or directory", not_found=True)


@pytest.mark.parametrize("failure", [NO_ROOM, MISSING])
def test_a_spawn_that_fails_for_a_while_is_tried_again_at_no_cost(failure):
    run, lines = Run(max_restarts=1), []
    run.serve()
    run.crash()
    for _ in range(10):
        run.start()
        lines += of(run.send(failure), e.Say)
    run.serve()
    assert (run.state.public, run.state.restarts, len(lines)) == ("serving", 1, 1)


@pytest.mark.parametrize(("failure", "status", "seconds"), [(NO_ROOM, 75, 120), (MISSING, 127, 0)])
def test_a_first_spawn_that_goes_on_failing_ends_it(failure, status, seconds):
    run = Run()
    run.state = replace(run.state, due=0)
    while run.state.outcome is None:
        run.start()
        run.send(failure)
    assert (run.state.outcome, run.now) == (status, seconds)


def test_a_start_that_is_prepared_for_a_checkpoint_serves_only_once_restored():
    run = Run("--checkpoint-prepare-on-startup")
    for waiting in ("starting", "restarting"):
        run.serve()
        assert run.state.public == waiting
        assert "/checkpoint/restore" in run.state.reason
        assert only(run.send(e.Restored()), e.Say).text.startswith("serving at")
        assert (run.state.public, run.state.reason) == ("serving", "")
        run.crash()


def test_what_will_not_go_is_named():
    run = Run()
    run.serve()
    run.send(e.Died("vLLM exited", 0))
    run.send(run.diagnosed(Cause.ENGINE_BUG, "serving"))
    assert "process 7" in only(run.send(e.Cleared("process 7 (VLLM::Worker)")), e.Say).text
    assert run.state.outcome == 75


def test_a_stop_goes_to_the_top_then_to_all_then_kills():
    run = Run()
    run.serve()
    assert only(run.send(TERM), e.SendSignal) == e.SendSignal(signal.SIGTERM, everyone=False)
    assert run.send(e.Tick(), after=1.5) == []
    assert run.send(e.Tick(), after=0.5) == [e.SendSignal(signal.SIGTERM, everyone=True)]
    assert run.send(e.Tick(), after=22.5) == []
    assert only(run.send(e.Tick(), after=0.5), e.SendSignal) == e.SendSignal(signal.SIGKILL, everyone=True)
    run.send(e.Cleared())
    assert (run.state.public, run.state.outcome) == ("stopped", 0)


@pytest.mark.parametrize(
    ("words", "limit", "expected"),
    [([], 1, (1, 1)), (["--shutdown-timeout", "10"], 25, (10, 25)), (["--shutdown-timeout", "60"], 25, (60, 65))],
)
def test_a_drain_delays_the_later_signals(words, limit, expected):
    run = Run(*words, stop_timeout=limit)
    assert stop_schedule(run.policy.settings, run.state.asked.base) == expected


def test_a_stop_does_not_hide_a_give_up():
    run = Run(max_restarts=0)
    run.serve()
    run.send(e.Died("vLLM exited", 0))
    run.send(run.diagnosed(Cause.GPU_OOM, "serving"))
    run.send(TERM)
    run.send(e.Cleared())
    assert run.state.outcome == 75


def test_a_restart_on_request_is_free_and_a_reset_takes_effect_with_it():
    run = Run()
    run.serve()
    run.crash(Cause.GPU_OOM)
    assert run.serve().changes
    assert not of(run.send(e.ResetAsked()), e.SendSignal)
    run.send(run.restart())
    assert run.state.public == "restarting"
    run.send(e.Cleared())
    assert run.serve().changes == ()
    assert run.state.spent == 1


def test_after_a_reset_the_status_owns_up_and_a_crash_brings_the_users_settings():
    run = Run()
    run.serve()
    run.crash(Cause.GPU_OOM)
    run.serve()
    run.send(e.ResetAsked())
    assert "keeps the dropped settings" in run.state.reason
    run.crash(Cause.GPU_OOM)
    assert run.serve().changes == ()
    run.crash(Cause.GPU_OOM)
    assert run.serve().changes


def test_crashes_blamed_on_one_request_cost_nothing():
    run = Run(max_restarts=1)
    run.serve()
    run.crash(Cause.GPU_OOM)
    assert run.serve().changes
    assert only(run.crash(Cause.GPU_OOM, blamed=("1", "2")), e.RecordIncident).steps
    assert (run.state.spent, run.state.due) == (0, run.now)
    assert run.serve().changes == ()


@pytest.mark.parametrize(("budget", "starts"), [(0, 1), (1, 3)])
def test_a_suspect_of_the_shields_is_worth_one_restart_beyond_the_budget(budget, starts):
    run = Run(max_restarts=budget)
    while run.state.outcome is None:
        run.serve()
        run.send(e.Died("vLLM exited", 0))
        run.send(replace(run.diagnosed(Cause.ENGINE_BUG, "serving"), has_suspect=True))
        run.send(e.Cleared())
    assert run.state.starts == starts


def test_the_shield_holds_requests_before_vllm_is_signalled():
    run = Run()
    run.serve()
    assert [type(action) for action in run.send(run.restart())][1:3] == [e.HoldRequests, e.SendSignal]


def test_the_watch_clock_stands_still_while_stopped_or_blocked():
    world = {"now": 100.0, "blocked": False}
    clock = WatchClock(lambda: world["blocked"], lambda: world["now"])
    readings = []
    for step, blocked in ((1, False), (3600, False), (1, True), (0.5, False)):
        world.update(now=world["now"] + step, blocked=blocked)
        readings.append(clock())
    assert readings == [1, 2, 2, 2.5]


@pytest.mark.parametrize(("served", "sequences"), [(86399, 32), (86400, 64)])
def test_a_requested_restart_after_a_day_drops_a_guess(served, sequences):
    run = Run("--max-num-seqs", "64")
    run.serve()
    run.crash(Cause.SILENT_DEATH)
    run.serve()
    said = [say.text for say in of(run.send(run.restart(), after=served), e.Say)]
    run.send(e.Cleared())
    assert run.start().get("--max-num-seqs") == sequences
    assert any("--max-num-seqs: 32 -> 64" in line for line in said) == (sequences == 64)


def test_a_remedy_is_checked_against_what_preflight_found():
    run = Run("-tp", "2")
    run.state = replace(run.state, asked=replace(run.state.asked, facts=Facts(platform="cpu")))
    for _ in range(2):
        run.serve()
        run.crash(Cause.NCCL_ERROR)
    assert [change.name for change in run.state.history.degraded] == ["--disable-custom-all-reduce"]
