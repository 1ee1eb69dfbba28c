"""Reloads, crashes, doubts and stops in any order, in a world that answers what it is asked at any later time."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.policy.machine_run import NO_ROOM, PORT, TERM, UP, Run
from vguard.core.failure import Cause, Hang
from vguard.policy import events as e
from vguard.policy.state import Role, RunState, Start

OPTIONS = (
    *({}, {"shield": True}, {"standby": True}, {"shield": True, "standby": True}, {"mode": "observe"}),
    *[{"shield": True, "spare_gpus": ("1",)}] * 3,
)


@dataclass(eq=False)
class Vllm:
    start: Start
    is_parked: bool = False
    is_up: bool = False
    is_ending: bool = False


class World:
    def __init__(self, random, options, budget):
        self.random, self.run, self.budget = random, Run(max_restarts=budget, **options), budget
        self.acts = options.get("mode") != "observe"
        self.current = self.other = self.has_traffic = None
        self.owed, self.at_once = [], []  # events, each with the vLLM that it is about
        self.is_kind = self.stop_asked = self.is_refusing = False
        self.reloads, self.answers, self.good = {}, {}, "m"

    def chance(self, share):
        return not self.is_kind and self.random.random() < share

    def step(self):
        lives = [each for each in (self.current, self.other) if each and not each.is_ending]
        choices = ["tick"] * 3 + ["owed"] * 12 * bool(self.owed)
        if not self.is_kind:
            choices += ["exit", "hang", "doubt", "no doubt"] * bool(lives) + ["restart", "reload", "reload", "reset"]
            choices += ["stop"] * self.chance(0.3) + ["unusable"] * (self.other in lives)
        about, choice = None, "owed" if self.at_once else self.random.choice(choices)
        if choice == "owed":
            # What is about one vLLM comes in order.
            about = None if self.at_once else self.random.choice(self.owed)[0]
            about, event = self.at_once.pop(0) if self.at_once else self.pop(about)
        elif choice in ("restart", "reload"):
            event = self.run.restart(self.chance(0.5)) if choice == "restart" else self.run.reload(f"m{self.run.now}")
            self.reloads[event.reload.asked.number] = event.reload.asked.base.get("--model")
        else:
            about = (
                self.other
                if choice == "unusable"
                else None
                if choice in ("tick", "stop", "reset")
                else self.random.choice(lives)
            )
            event = {
                "tick": e.Tick(),
                "exit": e.Died("exited", 0),
                "hang": e.Died("hangs", hang=Hang("frozen")),
                "doubt": e.Doubted("no answer"),
                "no doubt": e.Doubted(None),
                "unusable": e.Unusable("it is stopped", self.chance(0.3)),
                "stop": TERM,
                "reset": e.ResetAsked(),
            }[choice]
        self.stop_asked |= choice == "stop"
        self.deliver(about, event)

    def pop(self, about):
        return self.owed.pop(next(at for at, (each, _) in enumerate(self.owed) if each is about))

    def deliver(self, about, event):
        if about and about not in (self.current, self.other):
            return
        if about and event is UP:
            about.is_up = True
        wrapped = e.OfOther(event) if about and about is self.other else event
        if about and isinstance(event, e.Cleared):
            self.current, self.other = (None if each is about else each for each in (self.current, self.other))
        before = self.run.state
        for action in self.run.send(wrapped, after=self.random.choice([0, 0, 1, 70])):
            self.perform(action)
        self.check(before, wrapped)

    def perform(self, action):
        match action:
            case e.CheckReadiness():
                self.owed.append((None, e.ReadinessChecked(PORT if self.chance(0.3) else None)))
            case e.CheckRoom(start):
                checked = e.RoomChecked(start, "room", self.chance(0.3)) if self.chance(0.2) else e.RoomChecked(start)
                self.owed.append((None, checked))
            case e.Spawn(start):
                assert not (self.current or self.stop_asked)
                assert self.acts or (start.launch == self.run.state.asked.base and self.run.state.starts == 1)
                if self.chance(0.1):
                    self.at_once.append((None, NO_ROOM))
                else:
                    self.current = Vllm(start)
                    self.owed.append((self.current, UP))
            case e.Prepare(start):
                assert self.current
                assert not (self.other or self.stop_asked)
                self.other = Vllm(start, is_parked=not self.run.policy.settings.spare_gpus)
                self.owed += [(self.other, UP)] * (not self.other.is_parked) + [(self.other, e.Prepared())]
            case e.Swap():
                self.current, self.other = self.other, self.current
                assert not self.current.is_ending
                if self.current.is_parked:
                    self.current.is_parked = False
                    self.owed.append((self.current, UP))
            case e.Diagnose(_, kill, of_other):
                assert kill == self.acts
                vllm = self.other if of_other else self.current
                diagnosed = self.run.diagnosed(self.random.choice(list(Cause)), "serving" if vllm.is_up else "startup")
                self.end(vllm, diagnosed) if kill else self.owed.append((vllm, diagnosed))
            case e.AwaitEnd():
                self.end(self.current)
            case e.EndOther():
                self.end(self.other)
            case e.AwaitDrain(of_other) if not self.chance(0.3):
                self.owed.append((self.other if of_other else self.current, e.Drained()))
            case e.SendSignal():
                assert self.stop_asked or self.reloads
            case e.ForwardRequests():
                assert self.current.is_up
                assert not self.is_refusing
                self.has_traffic = self.current
            case e.HoldRequests() | e.HoldNewRequests() | e.TurnRequestsAway():
                self.has_traffic, self.is_refusing = None, self.is_refusing or action == e.TurnRequestsAway()
            case e.SaveHistory():
                assert self.acts
            case e.ReloadEnded(number, status):
                assert number not in self.answers
                self.answers[number] = status
                self.good = self.good if status else self.reloads[number]

    def end(self, vllm, *events):
        assert not vllm.is_ending
        vllm.is_ending = True
        self.owed += [(vllm, event) for event in (*events, e.Cleared())]

    def check(self, before, event):
        state = self.run.state
        assert self.is_refusing == (state.outcome is not None)
        assert self.has_traffic is (self.current if state.run_state is RunState.SERVING else None)
        assert (self.other is None) == (state.other is None)
        if self.current and self.other and not self.other.is_parked:
            assert self.current.start.on_spare_gpus != self.other.start.on_spare_gpus
        if state.run_state is RunState.SERVING:
            assert self.current.start.launch.get("--model") == self.good
        if isinstance(event, e.OfOther) and before.other and not before.other.has_served:
            assert (state.spent <= before.spent, state.outcome) == (True, before.outcome)
        assert before.outcome is None or state.outcome == before.outcome
        assert state.outcome != 0 or self.stop_asked
        assert not self.stop_asked or state.outcome is not None
        assert self.reloads or state.outcome is not None or state.spent <= self.budget + 1


@settings(max_examples=300)
@given(st.randoms(use_true_random=True), st.sampled_from(OPTIONS), st.integers(0, 5), st.integers(0, 120))
def test_it_ends_serving_a_launch_that_was_asked_for_or_stopped_with_the_right_status(random, options, budget, steps):
    world = World(random, options, budget)
    for _ in range(steps):
        world.step()
    world.is_kind = True
    for _ in range(150):
        world.step()
    state = world.run.state
    assert world.answers.keys() == world.reloads.keys()
    if state.run_state is RunState.ENDED:
        assert state.outcome in ((0, 75, 78) if world.stop_asked else (75, 78))
        assert not (world.acts and (world.current or world.other))
        return
    assert (state.run_state, state.reload, world.stop_asked) == (RunState.SERVING, None, False)
    if world.run.policy.keeps_next_start and not state.preparation.is_impossible:
        assert state.other.role in (Role.READY, Role.DOUBTED)
