"""The state machine, with values and a made-up clock."""

import signal
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vguard.core.facts import Facts
from vguard.core.failure import Cause, Diagnosis, Hang, LoggedFigures, Obstacle
from vguard.core.version import Version
from vguard.launch.read import read_serve
from vguard.policy import events as e
from vguard.policy.machine import advance, back_off, stop_schedule
from vguard.policy.state import MachineState, RunConfig, RunState
from vguard.recovery.situation import RecoveryContext
from vguard.settings import Settings
from vguard.supervisor.clock import WatchClock

PORT = Obstacle(Cause.PORT_IN_USE, "port 8000", 120)
TERM = e.StopAsked(signal.SIGTERM)


class Run:
    def __init__(self, *words, **options):
        launch = read_serve("vllm", ["m", *words], {}, Version(0, 35, 0))
        self.policy = RunConfig(Settings(**options), launch, "http://127.0.0.1:8000")
        self.state, self.now, self.incidents = MachineState(), 0.0, 0

    def send(self, event, after=0.0):
        self.now += after
        self.state, actions = advance(self.policy, self.state, event, self.now)
        return actions

    def start(self):
        self.send(e.Tick(), after=max(0, self.state.due - self.now))
        return only(self.send(e.ReadinessChecked(None)), e.Spawn).launch

    def serve(self):
        launch = self.start()
        self.send(e.BeganServing(LoggedFigures(), self.now))
        return launch

    def diagnosed(self, cause, phase, blamed=()):
        self.incidents += 1
        context = RecoveryContext(self.policy.settings.degrade, self.now + self.incidents / 1000)
        return e.Diagnosed(str(self.incidents), Diagnosis(cause, phase, "it died"), context, blamed)

    def crash(self, cause=Cause.ENGINE_BUG, after=0.0, blamed=()):
        phase = "serving" if self.state.run_state is RunState.SERVING else "startup"
        self.send(e.Died("vLLM exited", 0), after)
        return self.send(self.diagnosed(cause, phase, blamed)) + self.send(e.Cleared())


def of(actions, kind):
    return [action for action in actions if isinstance(action, kind)]


def only(actions, kind):
    [action] = of(actions, kind)
    return action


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


NO_ROOM = e.SpawnFailed("cannot run vllm: Resource temporarily unavailable", not_found=False)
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
    assert stop_schedule(Run(*words, stop_timeout=limit).policy) == expected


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
    run.send(e.RestartAsked())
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


@pytest.mark.parametrize(
    ("options", "prepared"), [({"standby": True}, True), ({}, False), ({"standby": True, "mode": "observe"}, False)]
)
def test_a_standby_is_prepared_once_vllm_serves(options, prepared):
    run = Run(**options)
    run.start()
    assert bool(of(run.send(e.BeganServing(LoggedFigures(), 0)), e.PrepareStandby)) == prepared


def test_the_shield_holds_requests_before_vllm_is_signalled():
    run = Run()
    run.serve()
    assert run.send(e.RestartAsked())[0] == e.HoldRequests()


def test_the_watch_clock_stands_still_while_stopped_or_blocked():
    world = {"now": 100.0, "blocked": False}
    clock = WatchClock(lambda: world["blocked"], lambda: world["now"])
    readings = []
    for step, blocked in ((1, False), (3600, False), (1, True), (0.5, False)):
        world.update(now=world["now"] + step, blocked=blocked)
        readings.append(clock())
    assert readings == [1, 2, 2, 2.5]


@settings(max_examples=150)
@given(st.data(), st.sampled_from(["act", "observe"]), st.integers(0, 3))
def test_invariants_hold_in_any_order_of_events(data, mode, budget):
    """The world answers what it was asked, at any later time, with signals and failures in between."""
    run = Run(mode=mode, max_restarts=budget)
    owed, alive, stop_asked, restart_asked, unstable = [], False, False, False, 0
    shield, at_once = e.HoldRequests(), []
    for _ in range(60):
        choices = ["tick"] * 3 + ["owed"] * 8 * bool(owed) + ["answer", "exit", "hang"] * 2 * alive
        choice = data.draw(st.sampled_from([*choices, "stop", "restart", "reset"]))
        choice = "spawn" if at_once else choice
        event = {
            "spawn": at_once and at_once.pop(),
            "tick": e.Tick(),
            "answer": e.BeganServing(LoggedFigures(), run.now),
            "exit": e.Died("exited", 0),
            "hang": e.Died("hangs", hang=Hang("frozen")),
            "stop": TERM,
            "restart": e.RestartAsked(),
            "reset": e.ResetAsked(),
        }.get(choice) or owed.pop(0)
        stop_asked |= choice == "stop"
        restart_asked |= choice == "restart" and mode == "act"
        alive &= not isinstance(event, e.Cleared)
        before = run.state
        for action in run.send(event, after=data.draw(st.sampled_from([0, 1, 70]))):
            match action:
                case e.CheckReadiness():
                    owed.append(e.ReadinessChecked(data.draw(st.sampled_from([None, None, PORT]))))
                case e.Spawn(launch):
                    assert not alive
                    assert not stop_asked
                    assert mode == "act" or (launch == run.policy.base and run.state.starts == 1)
                    alive, unstable = data.draw(st.sampled_from([True] * 5 + [False])), max(unstable, run.state.spent)
                    at_once = [] if alive else [NO_ROOM]
                case e.Diagnose(_, kill):
                    assert kill == (mode == "act")
                    phase = "serving" if before.run_state is RunState.SERVING else "startup"
                    owed += [run.diagnosed(data.draw(st.sampled_from(Cause)), phase)] + [e.Cleared()] * kill
                case e.AwaitEnd():
                    owed.append(e.Cleared())
                case e.SendSignal():
                    assert stop_asked or restart_asked
                case e.ForwardRequests() | e.HoldRequests() | e.TurnRequestsAway():
                    assert shield != e.TurnRequestsAway()
                    shield = action
                case e.SaveHistory():
                    assert mode == "act"
        assert (shield == e.TurnRequestsAway()) == (run.state.outcome is not None)
        assert (shield == e.ForwardRequests()) == (run.state.run_state is RunState.SERVING)
        assert unstable <= budget
        assert before.outcome is None or run.state.outcome == before.outcome
        assert run.state.outcome != 0 or stop_asked
        assert not stop_asked or run.state.outcome is not None
        if run.state.run_state is RunState.ENDED:
            assert mode == "observe" or not alive
            break
        # Something is always under way, so it cannot wait for ever with vLLM down.
        assert owed or run.state.due is not None or run.state.run_state in (RunState.STARTING, RunState.SERVING)


@pytest.mark.parametrize(("served", "sequences"), [(86399, 32), (86400, 64)])
def test_a_requested_restart_after_a_day_drops_a_guess(served, sequences):
    run = Run("--max-num-seqs", "64")
    run.serve()
    run.crash(Cause.SILENT_DEATH)
    run.serve()
    said = [say.text for say in of(run.send(e.RestartAsked(), after=served), e.Say)]
    run.send(e.Cleared())
    assert run.start().get("--max-num-seqs") == sequences
    assert any("--max-num-seqs: 32 -> 64" in line for line in said) == (sequences == 64)


def test_a_remedy_is_checked_against_what_preflight_found():
    run = Run("-tp", "2")
    run.policy = replace(run.policy, facts=Facts(platform="cpu"))
    for _ in range(2):
        run.serve()
        run.crash(Cause.NCCL_ERROR)
    assert [change.name for change in run.state.history.degraded] == ["--disable-custom-all-reduce"]
