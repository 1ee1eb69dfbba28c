"""The state machine, driven with values and a made-up clock."""

import itertools
import signal

from vguard.core.failure import Cause, Diagnosis, LoggedFigures, Obstacle
from vguard.core.history import History
from vguard.core.version import Version
from vguard.launch.read import read_serve
from vguard.policy import events as e
from vguard.policy.machine import advance
from vguard.policy.machine.other_start import BACKLOG_FIRST
from vguard.policy.state import AskedLaunch, MachineState, Reload, RunConfig, RunState
from vguard.recovery.situation import RecoveryContext
from vguard.settings import Settings

PORT = Obstacle(Cause.PORT_IN_USE, "port 8000", 120)
TERM = e.StopAsked(signal.SIGTERM)
NO_ROOM = e.SpawnFailed("cannot run vllm: Resource temporarily unavailable", not_found=False)
UP = e.BeganServing(LoggedFigures(), 0)


def of(actions, kind):
    return [action for action in actions if isinstance(action, kind)]


def only(actions, kind):
    [action] = of(actions, kind)
    return action


def launch_of(*words):
    return read_serve("vllm", words, {}, Version(0, 35, 0))


class Run:
    def __init__(self, *words, **options):
        self.policy = RunConfig(Settings(**options), "http://127.0.0.1:8000")
        self.state, self.now, self.incidents = MachineState(AskedLaunch(launch_of("m", *words))), 0.0, 0
        self.numbers, self.all = itertools.count(1), []

    def send(self, event, after=0.0):
        self.now += after
        self.state, actions = advance(self.policy, self.state, event, self.now)
        self.all += actions
        return actions

    def other(self, event, after=0.0):
        return self.send(e.OfOther(event), after)

    def start(self):
        """Gives the launch of the next start, be that cold or prepared."""
        self.send(e.Tick(), after=max(0, (self.state.due or 0) - self.now))
        self.send(e.ReadinessChecked(None))
        assert self.state.run_state is RunState.STARTING
        return self.state.running.launch

    def serve(self):
        launch = self.start()
        self.send(e.BeganServing(LoggedFigures(), self.now))
        return launch

    def begin_preparing(self):
        due = max(self.state.preparation.due or 0, self.state.since + BACKLOG_FIRST)
        self.send(e.Tick(), after=max(0, due - self.now))
        return only(self.send(e.RoomChecked(of(self.all, e.CheckRoom)[-1].start)), e.Prepare).start.launch

    def prepare(self):
        """Until the other start is ready. Gives its launch."""
        launch = self.begin_preparing()
        if self.policy.settings.spare_gpus:
            self.other(UP)
        self.other(e.Prepared())
        return launch

    def diagnosed(self, cause, phase, blamed=()):
        self.incidents += 1
        context = RecoveryContext(self.policy.settings.degrade, self.now + self.incidents / 1000)
        return e.Diagnosed(str(self.incidents), Diagnosis(cause, phase, "it died"), context, blamed)

    def crash(self, cause=Cause.ENGINE_BUG, after=0.0, blamed=()):
        phase = "serving" if self.state.run_state is RunState.SERVING else "startup"
        send = self.other if only(self.send(e.Died("vLLM exited", 0), after), e.Diagnose).of_other else self.send
        return send(self.diagnosed(cause, phase, blamed)) + send(e.Cleared())

    def crash_other(self, cause=Cause.ENGINE_BUG, phase="startup"):
        return self.other(e.Died("vLLM exited", 0)) + self.other(self.diagnosed(cause, phase)) + self.other(e.Cleared())

    def restart(self, is_unchanged=False):
        asked = AskedLaunch(self.state.asked.base, self.state.asked.facts, next(self.numbers))
        return e.ReloadAsked(Reload(asked, is_restart=True), is_unchanged)

    def reload(self, *words):
        return e.ReloadAsked(Reload(AskedLaunch(launch_of(*words), number=next(self.numbers)), History()))
