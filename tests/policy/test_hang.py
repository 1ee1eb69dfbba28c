"""The judge against a made-up server and a made-up clock."""

import shlex
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vguard.core.gpu import Gpu
from vguard.core.samples import CanaryTrip, CpuUse, EngineSample, ProbeAnswer, ProbeOutcome, StoppedProcess
from vguard.core.version import Version
from vguard.launch.read import read_command
from vguard.policy.hang.judge import CheckLoop, CheckTokenizer, HangJudge, ProbeEngine, ReportHang, ScrapeMetrics, Warn
from vguard.policy.hang.signs import gpus_are_idle
from vguard.policy.hang.timeouts import HangTimeouts, is_all_local
from vguard.releases.known import NEWEST

SERVED, ASLEEP = ProbeAnswer(ProbeOutcome.SERVED), ProbeAnswer(ProbeOutcome.ASLEEP)
REFUSED, FULL, FAILED = (
    ProbeAnswer(ProbeOutcome.REFUSED, "401"),
    ProbeAnswer(ProbeOutcome.UNAVAILABLE, "503"),
    ProbeAnswer(ProbeOutcome.FAILED, "500"),
)
LOOP_SILENT = ProbeAnswer(ProbeOutcome.FAILED, "/health_generate gives 503")


@dataclass
class Core:
    requests: int = 0
    works: bool = True  # on the requests that it has
    frozen: bool = False  # not even on vguard's
    tokens: int = 0
    kv: float = 0.0


class World:
    STEP = 0.5

    def __init__(self, timeout=None, engines=1, step_timeout=300, all_local=True, has_spare=False, **state):
        self.now = 1000.0
        self.judge = HangJudge(HangTimeouts.of(timeout, step_timeout, all_local), self.now)
        self.judge.saw_spare(has_spare)
        self.cores = [Core() for _ in range(engines)]
        self.core = self.cores[0]
        self.metrics = self.answers = self.obeys_rank = True
        self.asleep = self.gpus_idle = self.queue_is_long = self.prefills = self.metrics_fail = False
        self.streams = True  # False for a pooling model, whose probe has no early status line
        self.flood = None  # where clients' text queues: "tokenize", "route" (the probe's own) or "both"
        self.engine_spins = self.api_server_works = self.logs = self.compiles = self.all_stopped = False
        self.stopped = self.reply = self.loop = self.long_call = self.canary = None
        self.trips = []
        self.asks, self.warnings, self.verdicts, self.pending = [], [], [], {}
        self.set(**state)

    def set(self, **state):
        assert set(state) <= set(vars(self))
        vars(self).update(state)

    def run(self, seconds):
        """How long it took to a verdict; None if there was none."""
        began, count = self.now, len(self.verdicts)
        while self.now < began + seconds:
            self.now += self.STEP
            self._work()
            self._send_canaries()
            stopped = self.stopped and StoppedProcess(self.stopped, self.all_stopped)
            self.judge.saw_host(self.now, stopped, self.gpus_idle, self.compiles)
            works = self.engine_spins or any(core.requests and not core.frozen for core in self.cores)
            api_server = self.STEP * bool(self.flood or self.api_server_works)
            self.judge.saw_cpu(self.now, CpuUse(self.STEP, api_server, self.STEP * works))
            if self.logs:
                self.judge.saw_output(self.now)
            self.judge.saw_long_call(self.now, self.long_call)
            for action in self.judge.decide(self.now):
                self._take(action)
            if self.answers:
                self._answer()
            if len(self.verdicts) > count:
                return self.now - began
        return None

    def _work(self):
        for core in self.cores:
            if core.requests and core.works and not core.frozen:
                core.kv, core.tokens = (core.kv + 0.001, core.tokens) if self.prefills else (core.kv, core.tokens + 9)

    def _send_canaries(self):
        """Each takes one step. One to a frozen engine stays where it is."""
        for trip, core in zip(self.trips[-len(self.cores) :], self.cores, strict=False):
            if trip.ended_at is None and not (core.frozen or self.queue_is_long):
                trip.ended_at, trip.was_served, core.tokens = self.now, True, core.tokens + 8
        if self.canary and self.now % self.canary == 0:
            self.trips += [CanaryTrip(self.now) for _ in self.cores]
        self.judge.saw_canaries(self.trips[-32:])

    def _take(self, action):
        if isinstance(action, Warn):
            self.warnings.append(action.text)
        elif isinstance(action, ReportHang):
            self.verdicts.append(action.reason)
        else:
            assert isinstance(action, ProbeEngine | CheckTokenizer) or type(action) not in self.pending
            self.pending[type(action)] = action
            self.asks += [self.now] * isinstance(action, ProbeEngine)

    def _answer(self):
        if self.pending.pop(ScrapeMetrics, None):
            samples = {
                str(n): EngineSample((core.tokens, core.kv), core.tokens, core.requests, self.asleep)
                for n, core in enumerate(self.cores)
            }
            self.judge.scraped(self.now, None if self.metrics_fail else samples if self.metrics else {})
        if self.pending.pop(CheckLoop, None):
            self.judge.loop_checked(self.now, self.loop)
        if self.flood not in ("tokenize", "both") and self.pending.pop(CheckTokenizer, None):
            self.judge.tokenizer_answered()
        if self.flood not in ("route", "both") and (ask := self.pending.get(ProbeEngine)):
            if self.streams and not self.reply:
                self.judge.stream_opened()
            core = self.cores[int(ask.rank or 0) if self.obeys_rank else 0]
            if self.reply or not (core.frozen or self.queue_is_long):
                core.tokens += self.reply is None
                del self.pending[ProbeEngine]
                self.judge.answered(self.now, self.reply or SERVED)


def busy(*args, **state):
    world = World(*args, **state)
    for core in world.cores:
        core.requests = 50
    assert world.run(60) is None
    return world


@pytest.mark.parametrize("prefills", [False, True])
@pytest.mark.parametrize("timeout", [None, 5])
def test_an_engine_that_moves_is_not_even_asked(timeout, prefills):
    world = busy(timeout, prefills=prefills, queue_is_long=True)
    assert world.run(1000) is None
    assert world.asks == world.warnings == []
    assert world.judge.idle_since is None
    assert world.judge.worked_after > world.now - 15


@pytest.mark.parametrize(("timeout", "least", "most"), [(None, 30, 45), (3600, 30, 45), (5, 2.5, 5)])
def test_an_idle_engine_is_asked_now_and_then(timeout, least, most):
    world = World(timeout)
    assert world.run(600) is None
    gaps = [later - earlier for earlier, later in zip(world.asks, world.asks[1:], strict=False)]
    assert least <= min(gaps) <= max(gaps) <= most
    assert world.judge.idle_since < 1002, "vguard's own requests are not work"


@pytest.mark.parametrize("canary", [1, 30])
@pytest.mark.parametrize("engines", [1, 2])
def test_the_canary_takes_the_place_of_the_idle_probe_and_is_not_work(canary, engines):
    world = World(engines=engines, canary=canary)
    assert world.run(600) is None
    assert world.asks == world.warnings == []
    assert world.judge.idle_since < 1002
    world.core.tokens += 100
    world.run(10)
    assert world.now - world.judge.idle_since <= 10


def test_without_metrics_too_an_engine_that_answers_the_canary_is_not_probed():
    world = World(canary=30, metrics=False)
    world.run(600)
    assert world.asks == []
    assert world.judge.worked_after > world.now - 31


@pytest.mark.parametrize("engines", [1, 3])
@pytest.mark.parametrize("canary", [1, 30])
def test_canaries_hide_no_engine_that_froze_while_idle(engines, canary):
    world = World(engines=engines, canary=canary)
    world.run(100)
    world.cores[-1].frozen = True
    assert 330 <= world.run(1000) <= 375


def test_an_engine_that_has_served_only_canaries_and_now_fails_every_request():
    world = World(canary=30)
    world.run(100)
    world.set(canary=None, reply=FAILED)
    assert world.run(1000)


def test_a_canary_in_a_long_queue_does_not_pass_for_the_work_that_is_done():
    world = busy(canary=30, prefills=True, queue_is_long=True)
    assert world.run(1000) is None
    assert world.warnings == []


def test_a_request_between_two_scrapes_ends_the_idle_time():
    world = World()
    world.run(112)
    world.core.tokens += 16
    world.run(10)
    assert world.now - world.judge.idle_since <= 10


@pytest.mark.parametrize("start", [World, busy])
@pytest.mark.parametrize(
    ("options", "state", "least", "most"),
    [
        ({}, {}, 330, 375),
        ({"step_timeout": 40}, {}, 330, 375),
        ({"step_timeout": 1200}, {}, 1230, 1275),
        ({}, {"stopped": "EngineCore"}, 5, 6),
        ({}, {"stopped": "vllm", "answers": False}, 5, 6),
        ({}, {"stopped": "vllm", "answers": False, "all_stopped": True}, 20, 21),
        ({}, {"stopped": "EngineCore", "metrics": False}, 5, 6),
        ({}, {"gpus_idle": True}, 90, 135),
        ({}, {"gpus_idle": True, "compiles": True}, 330, 375),
        ({"has_spare": True}, {}, 330, 340),
        ({}, {"gpus_idle": True, "metrics": False}, 90, 160),
        ({"all_local": False}, {"gpus_idle": True}, 330, 375),
        ({}, {"answers": False}, 330, 375),
        ({}, {"metrics": False, "loop": LOOP_SILENT}, 330, 400),
        ({}, {"streams": False}, 330, 380),
        ({}, {"metrics_fail": True}, 330, 380),
        ({}, {"flood": "tokenize"}, 330, 375),
        ({}, {"flood": "both", "stopped": "EngineCore"}, 5, 6),
        ({}, {"flood": "both", "loop": LOOP_SILENT}, 330, 400),
        ({"timeout": 5}, {}, 5, 10),
        ({"timeout": 900}, {"stopped": "EngineCore", "gpus_idle": True}, 900, 910),
    ],
)
def test_how_long_a_frozen_engine_is_given(start, options, state, least, most):
    world = start(**options)
    world.run(12)
    world.core.frozen = True
    world.set(**state)
    assert least <= world.run(2000) <= most
    assert world.run(500) is None, "one verdict for one stall"


def test_a_long_step_is_survived_and_the_next_stall_starts_from_nothing():
    world = busy()
    for _ in range(3):
        world.core.frozen = True
        assert world.run(329) is None
        world.core.frozen = False
        assert world.run(10) is None


def test_evidence_must_last():
    world = busy()
    world.core.frozen = True
    for _ in range(3):
        world.set(stopped="Worker", gpus_idle=True)
        assert world.run(4) is None
        world.set(stopped=None)
        assert world.run(84) is None
        world.set(gpus_idle=False)
        assert world.run(1) is None


@pytest.mark.parametrize("idle", range(60, 66))
def test_an_engine_that_is_stopped_just_after_its_work_began(idle):
    """The next read of the counters shows that work, though it was done before the stop."""
    world = World()
    world.run(idle)
    world.core.requests = 3
    world.run(0.5)
    world.core.frozen, world.stopped = True, "EngineCore"
    assert 5 <= world.run(100) <= 6


def test_a_paused_server_whose_processes_are_continued_one_by_one():
    world = busy()
    world.core.frozen = True
    world.set(stopped="vllm", all_stopped=True, answers=False)
    assert world.run(15) is None
    world.set(stopped="EngineCore", all_stopped=False, answers=True)
    assert world.run(4) is None
    world.core.frozen, world.stopped = False, None
    assert world.run(60) is None


def time_to_doubt(world, most=300):
    began = world.now
    while world.judge.doubt is None and world.now < began + most:
        assert world.run(World.STEP) is None
    return world.judge.doubt and world.now - began


def test_only_the_engine_with_the_traffic_is_probed_often():
    serving, spare = World(has_spare=True), World(has_spare=True)
    spare.judge.saw_spare(False)
    for world in (serving, spare):
        world.run(120)
    assert len(spare.asks) <= 4 < 20 <= len(serving.asks)


@pytest.mark.parametrize("start", [World, busy])
def test_with_a_spare_a_frozen_engine_is_in_doubt_long_before_it_hangs(start):
    world = start(has_spare=True)
    assert time_to_doubt(world) is None
    world.core.frozen = True
    assert 10 <= time_to_doubt(world) <= 17
    world.core.frozen = False
    world.run(3)
    assert world.judge.doubt is None


def test_doubt_allows_ten_times_the_longest_wait_that_was_survived():
    world = busy(has_spare=True)
    world.core.frozen = True
    assert time_to_doubt(world, 10) is None
    world.core.frozen = False
    world.run(10)
    world.core.frozen = True
    assert 40 <= time_to_doubt(world) <= 100


def test_a_compiler_puts_doubt_off_and_its_time_does_not_count_as_a_slow_step():
    world = busy(has_spare=True)
    world.core.frozen, world.compiles = True, True
    assert time_to_doubt(world) is None
    world.core.frozen = world.compiles = False
    world.run(10)
    world.core.frozen = True
    assert time_to_doubt(world) <= 17


@pytest.mark.parametrize(
    "state",
    [{"metrics": False}, {"asleep": True}, {"reply": ASLEEP}, {"reply": REFUSED}, {"flood": "both"}, {"long_call": 1}],
    ids=str,
)
def test_no_doubt_unless_the_probe_waits_at_an_engine_that_is_known_to_stand_still(state):
    world = busy(has_spare=True, **state)
    world.core.frozen = True
    assert time_to_doubt(world) is None


def test_a_long_queue_raises_no_doubt():
    assert time_to_doubt(busy(has_spare=True, queue_is_long=True, prefills=True)) is None


def test_a_stopped_process_that_the_engine_does_not_need():
    world = World(stopped="python")
    assert world.run(600) is None
    assert len(world.asks) <= 21
    world.core.requests = 3
    world.run(5)
    asked = len(world.asks)
    assert world.run(600) is None
    assert len(world.asks) == asked


def test_a_leap_of_the_clock_is_no_verdict_until_the_counters_have_been_read_again():
    world = busy(5, queue_is_long=True)
    world.core.frozen = True
    world.run(4)
    assert world.asks
    world.now += 1000
    world.core.frozen = False
    assert world.run(60) is None


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("flood", ["route", "both"])
@pytest.mark.parametrize(("timeout", "gpus_idle"), [(20, False), (None, True)])
def test_a_probe_that_waits_behind_the_tokenizer_says_nothing_of_the_engine(timeout, gpus_idle, flood, streams):
    world = World(timeout, streams=streams)
    world.run(60)
    world.set(flood=flood, gpus_idle=gpus_idle)
    assert world.run(3000) is None
    assert "API server is too busy" in world.judge.unseen
    world.set(flood=None)
    assert world.run(60) is None
    assert world.judge.unseen is None


def test_an_engine_that_froze_during_a_flood_is_given_its_time_from_the_floods_end():
    world = World(20, flood="both")
    world.core.frozen = True
    assert world.run(500) is None
    world.set(flood=None)
    assert 20 <= world.run(100) <= 30


def test_with_failing_metrics_an_engine_that_uses_the_cpu_may_only_have_a_long_queue():
    world = World(5, metrics_fail=True, queue_is_long=True, engine_spins=True)
    assert world.run(500) is None
    assert "see why /metrics fails" in world.warnings[0]
    assert "a full queue looks like a hang" in world.judge.unseen


@pytest.mark.parametrize("has_opened", [False, True])
@pytest.mark.parametrize("timeout", [20, None])
def test_an_api_server_whose_loop_is_taken_up_by_clients(timeout, has_opened):
    """Old releases prepare images and videos in it, so that even /health waits for minutes."""
    world = World(timeout, queue_is_long=has_opened, gpus_idle=True)
    world.run(41 if timeout is None else 16)
    assert world.judge.is_stalled == has_opened
    world.set(answers=False, api_server_works=True)
    assert world.run(300) is None
    world.set(logs=True)
    assert world.run(3000) is None
    assert "API server is too busy" in world.judge.unseen
    world.set(logs=False)
    assert 325 <= world.run(1000) <= 335, "it spins"


def test_output_does_not_save_an_api_server_that_neither_answers_nor_works():
    assert World(20, answers=False, logs=True).run(100) <= 35


def test_connections_that_a_busy_api_server_drops_say_nothing_of_the_engine():
    world = World(20, gpus_idle=True)
    world.run(60)
    world.set(reply=FAILED, metrics_fail=True, api_server_works=True)
    assert world.run(1000) is None
    assert "API server is too busy" in world.judge.unseen
    world.set(api_server_works=False)
    assert 20 <= world.run(100) <= 30


def test_a_timeout_of_health_generate_that_came_late_is_the_api_servers():
    world = World(20, flood="both", loop=LOOP_SILENT)
    for _ in range(20):
        world.set(answers=False)
        assert world.run(30) is None
        world.set(answers=True)
        assert world.run(World.STEP) is None


def test_bursts_of_tokenizing_do_not_hide_a_frozen_pooling_model():
    world = World(streams=False)
    world.core.frozen = True
    for second in range(400):
        world.set(api_server_works=second % 60 < 3)
        world.run(1)
    assert world.verdicts


def test_a_long_call_is_no_hang_while_it_lasts_up_to_an_hour():
    world = busy(20, long_call=1, gpus_idle=True)
    for number in (2, 3):
        world.core.frozen = True
        assert world.run(3000) is None
        world.core.frozen = False
        world.run(10)
        world.set(long_call=number)
    world.core.frozen = True
    assert 3600 <= world.run(4000) <= 3650


def test_text_that_imitates_long_calls_hides_a_hang_neither_silently_nor_for_ever():
    world = busy(20)
    world.core.frozen = True
    for number in range(1, 60):
        world.set(long_call=number)
        assert world.run(60) is None
        assert "the log shows" in world.judge.unseen
    for number in range(60, 64):
        world.set(long_call=number)
        world.run(60)
    assert world.verdicts


def test_hangs_are_seen_again_after_a_long_call():
    world = World(20, long_call=1)
    world.run(60)
    assert world.judge.unseen
    world.set(long_call=None)
    world.run(1)
    assert world.judge.unseen is None


@pytest.mark.parametrize("state", [{"long_call": None}, {"stopped": "EngineCore"}])
def test_a_long_call_is_no_excuse_once_it_has_ended_or_the_engine_is_stopped(state):
    world = busy(20, long_call=1)
    world.core.frozen = True
    assert world.run(600) is None
    world.set(**state)
    assert 20 <= world.run(100) <= 40


@pytest.mark.parametrize("loop", [None, SERVED])
def test_without_metrics_a_full_queue_only_warns(loop):
    world = World(5, metrics=False, queue_is_long=True, loop=loop)
    assert world.run(3000) is None
    assert (len(world.asks), len(world.warnings)) == (1, 5)
    assert "--disable-log-stats" in world.warnings[0]


def test_a_passing_health_generate_does_not_save_a_spinning_scheduler():
    world = World(5, loop=SERVED)
    world.core.frozen = True
    assert world.run(10)


def test_a_sleeping_engine_is_never_asked_and_is_watched_again_when_it_wakes():
    world = busy(5, asleep=True, gpus_idle=True)
    world.core.frozen = True
    assert world.run(1000) is None
    assert world.asks == []
    world.set(asleep=False)
    assert world.run(10) >= 5


@pytest.mark.parametrize("state", [{"reply": ASLEEP}, {"loop": ASLEEP}])
def test_a_pause_that_the_metrics_do_not_show(state):
    world = busy(5)
    world.core.frozen = True
    world.set(gpus_idle=True, **state)
    assert world.run(1000) is None
    world.set(reply=None, loop=None)
    assert world.run(400) >= 320, "waking may block the engine's loop, but not for ever"


@pytest.mark.parametrize("reply", [REFUSED, FULL, FAILED])
def test_a_request_that_has_never_worked_proves_nothing(reply):
    world = World(5, reply=reply, gpus_idle=True)
    assert world.run(3000) is None
    assert world.judge.unseen == reply.detail
    assert len(world.asks) < 20
    world.set(reply=None)
    world.run(301)
    assert world.judge.unseen is None


def test_a_refusal_proves_nothing_even_with_requests_waiting():
    world = busy(5, reply=REFUSED)
    world.core.frozen = True
    assert world.run(1000) is None
    world.set(loop=LOOP_SILENT)
    assert world.run(10) >= 5
    assert "/health_generate" in world.verdicts[0]


def test_a_full_queue_that_does_not_move():
    world = busy(5, reply=FULL)
    world.core.frozen = True
    assert world.run(10) >= 5


def test_a_queue_that_was_last_seen_before_the_metrics_went_counts_for_nothing():
    world = busy(5)
    world.set(metrics=False, reply=FULL, gpus_idle=True)
    assert world.run(1000) is None


@pytest.mark.parametrize(("reply", "is_hang"), [(FAILED, True), (FULL, False), (REFUSED, False)])
def test_an_idle_engine_that_used_to_answer(reply, is_hang):
    world = World(5)
    world.run(10)
    world.set(reply=reply)
    assert bool(world.run(100)) == is_hang


def test_only_vguards_requests_move():
    world = busy()
    world.core.works = False
    assert world.run(2000) is None
    (warning,) = world.warnings
    assert "only vguard's own requests move: 50 more" in warning


def test_a_data_parallel_engine_without_requests_is_not_stuck():
    world = World(5, engines=3, queue_is_long=True)
    world.core.requests = 50
    assert world.run(1000) is None
    assert world.asks == []


def test_work_that_begins_on_another_engine_ends_the_question():
    world = World(5, engines=2, queue_is_long=True)
    world.run(4)
    assert world.asks
    world.cores[1].requests = 50
    assert world.run(1000) is None


@pytest.mark.parametrize("obeys_rank", [True, False])
def test_one_data_parallel_engine_freezes(obeys_rank):
    world = busy(5, engines=3, obeys_rank=obeys_rank)
    world.cores[2].frozen, proved = True, world.now
    assert world.run(10) >= 5
    assert world.verdicts[0].startswith("engine 2 ")
    assert world.judge.worked_after <= proved, "the others' work does not clear this one's errors"


def test_a_stale_queue_on_an_idle_server_that_picks_the_engine_itself():
    world = World(5, engines=2, obeys_rank=False)
    world.cores[1].requests, world.cores[1].works = 1, False
    assert world.run(1000) is None


def test_idle_data_parallel_engines_are_asked_in_turn():
    world = World(5, engines=4)
    world.cores[3].frozen = True
    assert world.run(60)
    assert world.verdicts[0].startswith("engine 3 ")


def test_health_generate_finds_an_idle_data_parallel_engine_that_froze_while_another_works():
    world = World(engines=3, loop=SERVED)
    world.core.requests = 50
    assert world.run(600) is None
    world.set(loop=LOOP_SILENT)
    assert world.run(1000) is None, "the busy engine has long steps"
    world.cores[2].frozen = True
    assert 330 <= world.run(1000) <= 420
    assert world.verdicts[0].startswith("engine 2 ")


def test_a_stopped_data_parallel_engine_that_shows_no_requests():
    world = World(engines=3)
    world.core.requests = 50
    world.run(60)
    world.cores[2].frozen, world.stopped = True, "EngineCore_DP2"
    assert world.run(30) >= 5


HEALTHY = st.fixed_dictionaries(
    {
        "seconds": st.sampled_from([0.5, 2, 7, 40]),
        "requests": st.lists(st.sampled_from([0, 1, 500]), min_size=2, max_size=2),
        "metrics": st.booleans(),
        "asleep": st.booleans(),
        "metrics_fail": st.booleans(),
        "streams": st.booleans(),
        "flood": st.sampled_from([None, "tokenize", "route", "both"]),
        "reply": st.sampled_from([None, REFUSED, FULL]),
        "loop": st.sampled_from([None, SERVED]),
    }
)


@given(st.sampled_from([None, 5]), st.integers(1, 2), st.booleans(), st.lists(HEALTHY, max_size=8))
def test_no_course_of_a_healthy_server_is_a_hang(timeout, engines, obeys_rank, phases):
    world = World(timeout, engines, obeys_rank=obeys_rank)
    for phase in map(dict, phases):
        seconds = phase.pop("seconds")
        for core, requests in zip(world.cores, phase.pop("requests"), strict=False):
            core.requests, core.works = requests, not phase["asleep"]
        world.set(**phase, queue_is_long=any(core.requests == 500 for core in world.cores))
        world.set(reply=ASLEEP if world.asleep else world.reply)
        assert world.run(seconds) is None


@pytest.mark.parametrize(
    ("figures", "idle"),
    [
        ([(0, 2**35), (0, 2**35)], True),
        ([(0, None)], True),
        ([], False),
        ([(0, 2**35), (100, 2**35)], False),
        ([(None, 2**35)], False),
        ([(0, 2**20)], False),
    ],
)
def test_idle_gpus(figures, idle):
    assert gpus_are_idle([Gpu(0, "", "", utilization=busy, used=used) for busy, used in figures]) == idle


@pytest.mark.parametrize(
    ("command", "version", "gpu_count", "local"),
    [
        ("vllm serve m", NEWEST, None, True),
        ("vllm serve m -tp 2", NEWEST, 2, True),
        ("vllm serve m -tp 2 --distributed-executor-backend ray", NEWEST, 2, False),
        ("vllm serve m -tp 2 --distributed-executor-backend my.Executor", NEWEST, 2, False),
        ("vllm serve m -tp 2 --nnodes 2", NEWEST, 1, False),
        ("bash -c 'vllm serve m -tp 2 --distributed-executor-backend ray'", NEWEST, 2, False),
        ("vllm serve m -tp 16", Version(0, 9, 2), None, False),
    ],
)
def test_idle_gpus_shorten_the_wait_only_if_every_worker_is_known_to_be_in_sight(command, version, gpu_count, local):
    assert is_all_local(read_command(shlex.split(command), {}, version), gpu_count) == local


@pytest.mark.parametrize(
    ("words", "env", "given", "plain", "idle_gpus"),
    [
        ("", {}, None, 330, 90),
        ("--profiler-config.profiler torch", {}, None, 1800, 1800),
        ("", {"VLLM_TORCH_PROFILER_DIR": "/traces"}, None, 1800, 1800),
        ("", {"VLLM_SERVER_DEV_MODE": "1"}, None, 1800, 1800),
        ("", {"VLLM_SERVER_DEV_MODE": "0"}, None, 330, 90),
        ("", {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}, None, 1800, 1800),
        ("", {"VLLM_SERVER_DEV_MODE": "1"}, 20, 20, 20),
        ("--enable-lora", {}, None, 330, 330),
        ("--enable-fault-tolerance", {}, None, 450, 210),
        ("--fault-tolerance-config.engine_recovery_timeout_sec 900", {}, None, 1230, 990),
        ("--fault-tolerance-config.engine_recovery_timeout_sec 900", {}, 20, 920, 920),
    ],
)
def test_a_launch_that_allows_long_work_is_given_longer(words, env, given, plain, idle_gpus):
    timeouts = HangTimeouts.for_launch(given, read_command(shlex.split(f"vllm serve m {words}"), env, NEWEST), 1)
    assert (timeouts.plain, timeouts.idle_gpus) == (plain, idle_gpus)
