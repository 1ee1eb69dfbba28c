"""vguard around a stand-in whose engine runs on CUDA."""

import contextlib
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import pytest

from tests.gpu.machine import set_environment
from tests.gpu.neighbour import neighbour
from tests.gpu.parked import leave_the_parked_start_alone_on_the_gpu
from tests.gpu.places import CI_LAYOUT, ON_THE_GPU, THOROUGH
from tests.nvml import GIB
from tests.support import is_running, wait_for
from vguard.policy.hang.signs import gpus_are_idle
from vguard.policy.hang.timeouts import HangTimeouts

CACHE = 2 * GIB  # the least for which vguard waits until a start's memory is free again
START_TIMEOUT = 120

AUTO = HangTimeouts.of(None, step_timeout=0, all_local=True)
# By now, an engine that stood still on an idle GPU would have been called hung.
PAST_A_VERDICT = AUTO.quiet + AUTO.idle_gpus + 4 * AUTO.scrape_interval


class GuardedEngine:
    def __init__(self, gpu, guard, standin, options=()):
        self._gpu, self._standin = gpu, standin
        standin.script({"plugin": "cuda_engine", "command": gpu.machine.cuda_user})
        set_environment(guard, gpu.machine.env)
        memory = ("--kv-cache-memory-bytes", CACHE, "--gpu-memory-utilization", gpu.share_for(CACHE))
        self.vguard = guard.serve(*memory, "--max-num-batched-tokens", 2048, "--max-model-len", 1024, options=options)
        self.vguard.wait_until_serving(timeout=START_TIMEOUT)
        assert self.vguard.complete().status_code == 200
        gpu.wait_until_held(CACHE)

    @property
    def engines(self):
        return self._standin.records("engines.jsonl")

    def answers(self, **order):
        """Whether a request is served whose first step follows that order."""
        (draft := self._standin.home / "next_step.new").write_text(json.dumps(order))
        draft.replace(draft.with_suffix(".json"))
        with contextlib.suppress(httpx.TransportError):
            body = {"prompt": "Hello", "max_tokens": 2}
            return self.vguard.client.post("/v1/completions", json=body, timeout=None).status_code == 200
        return False

    def wait_until_vguard_sees_the_cache(self):
        def is_seen():
            shown = self.vguard.status()["gpus"]
            return shown and shown[0]["used"] >= self._gpu.read().used - CACHE / 2

        self.vguard.wait_until(is_seen, "its status to show the engine's memory")

    def kill(self):
        os.kill(self.engines[-1]["pid"], signal.SIGKILL)

    def recovers_from(self, cause):
        """The incident, once the second start serves."""
        assert cause in self.vguard.wait_for_line("vguard: cause:")
        self.vguard.wait_until_serving(2, START_TIMEOUT)
        assert self.answers()
        (incident,) = json.loads(self.vguard.guard.run("incidents", "--json").stdout)["incidents"]
        return incident

    def stop(self):
        engine = psutil.Process(self.engines[-1]["pid"])
        assert self.vguard.stop() == 0
        assert not is_running(engine)
        self._gpu.wait_until_freed()


@pytest.fixture
def guarded(gpu, guard, standin):
    return GuardedEngine(gpu, guard, standin)


def quoted(incident):
    return "\n".join(item["text"] for item in incident["evidence"])


def test_after_running_out_of_memory_a_smaller_start_serves_the_same_work(guarded):
    assert not guarded.answers(full_batch=True)
    assert "out of memory" in quoted(guarded.recovers_from("gpu_oom"))
    first, second = guarded.engines
    assert second["cache"] < first["cache"]
    assert second["batch"] < first["batch"]
    assert guarded.answers(full_batch=True)
    guarded.stop()


def test_a_device_side_assert_is_a_cuda_fault_and_is_restarted_unchanged(guarded):
    assert not guarded.answers(position=8)
    incident = guarded.recovers_from("cuda_fault")
    assert "assert" in quoted(incident).lower()
    assert incident["changes"] == []
    guarded.stop()


def test_a_killed_engine_frees_its_memory_and_the_restart_follows(gpu, guarded, standin):
    if not gpu.shows_memory:
        pytest.skip("NVML has no figures for this GPU's memory")
    guarded.wait_until_vguard_sees_the_cache()
    # The second start holds back, so that whatever is on the GPU can only be the first one's.
    standin.script({"plugin": "cuda_engine", "command": gpu.machine.cuda_user, "hold": True})
    guarded.kill()
    gpu.wait_until_freed()
    # A wait that missed the release would last two minutes.
    guarded.vguard.wait_until(lambda: len(standin.starts) == 2, "the second start", timeout=30)
    standin.release()
    guarded.recovers_from("silent_death")
    guarded.stop()


def test_a_parked_start_holds_no_gpu_memory_until_it_takes_over(gpu, guard, standin):
    guarded = GuardedEngine(gpu, guard, standin, ["--standby"])
    leave_the_parked_start_alone_on_the_gpu(gpu, guarded.vguard, START_TIMEOUT)
    assert guarded.answers()
    assert len(guarded.engines) == 2
    gpu.wait_until_held(CACHE)
    guarded.stop()


def test_a_neighbour_is_reported_and_left_alone_and_holds_up_no_restart(gpu, guarded):
    if not gpu.shows_memory or not (ours := gpu.newcomers()):
        pytest.skip("NVML does not show which processes hold this GPU's memory")
    guarded.wait_until_vguard_sees_the_cache()
    now, amount = gpu.read(), GIB // 2
    if guarded.engines[0]["pid"] in ours:  # so vguard knows the others for neighbours, and waits for a quarter more
        amount += sum(each.used or 0 for each in now.processes if each.pid not in ours) // 4
    if amount > now.free / 2:
        pytest.skip("the GPU is too full for a neighbour that would stand out among the others")
    with neighbour(gpu, amount) as other:
        gpu.wait_until_held(CACHE + amount)
        if gpu.newcomers().keys() == ours.keys():
            pytest.skip("NVML shows the processes on this GPU as one")
        guarded.vguard.wait_for_line(f"GPU {now.index} has a neighbour")
        assert guarded.answers()
        assert len(guarded.engines) == 1
        guarded.kill()
        guarded.recovers_from("silent_death")
        assert is_running(other)
    guarded.stop()


@pytest.mark.parametrize(
    ("rehearsal", "seconds"),
    [
        pytest.param("gpu", PAST_A_VERDICT, marks=ON_THE_GPU),
        pytest.param(CI_LAYOUT, 0, marks=pytest.mark.lengthy),
        pytest.param("mig", 0, marks=THOROUGH),
        pytest.param("alone", PAST_A_VERDICT, marks=THOROUGH),
    ],
    indirect=["rehearsal"],
)
def test_a_step_that_keeps_the_gpu_busy_is_no_hang(gpu, guarded, standin, seconds):
    with ThreadPoolExecutor(1) as client:
        answered = client.submit(guarded.answers, busy_seconds=seconds + 60)
        try:
            wait_for(lambda: not gpus_are_idle([gpu.read()]), "NVML to show that the GPU is busy")
            ended_early = wait([answered], timeout=seconds).done
        finally:
            standin.release()
    assert guarded.vguard.said("vguard: cause:") == []
    assert not ended_early
    assert answered.result()
    assert len(guarded.engines) == 1
    guarded.stop()
