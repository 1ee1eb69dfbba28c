"""The failures that vguard was made for, on the releases that had them, as far as a CPU can show them."""

import concurrent.futures
import contextlib
import re
import shutil
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests.real.ray_nodes import Cluster
from tests.support import is_running, wait_for
from tests.support.real import START_TIMEOUT, engine_of, load, on_releases

pytestmark = [pytest.mark.real, pytest.mark.thorough]

STALL = 15  # seconds; Ray's compiled graph gives up after 10


@pytest.fixture
def cluster(real):
    folder = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))  # a socket's path is limited
    cluster = Cluster(real, folder / "c")
    try:
        cluster.head = cluster.start_head(gpus=2)
        yield cluster
    finally:
        cluster.clean_up()
        shutil.rmtree(folder, ignore_errors=True)


def ask_across_a_stall(running, cluster):
    """The status of a request during which a worker stands still."""
    assert running.complete().status_code == 200  # the first one builds the graph
    worker = cluster.head.processes("RayWorkerWrapper")[-1]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        worker.suspend()
        answer = pool.submit(running.complete)
        time.sleep(STALL)
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.resume()
        with contextlib.suppress(httpx.HTTPError):
            return answer.result().status_code


@on_releases("0.9.0")
def test_a_stall_on_ray_kills_vllm_as_it_comes_and_not_under_vguard(real, real_guard, cluster):
    words = (*real.ARGS, "--distributed-executor-backend", "ray", "-tp", "2")
    bare = real_guard.serve(*words, model=real.gpt2, env=cluster.env, options=("--mode", "observe"))
    bare.wait_until_serving(timeout=START_TIMEOUT)
    assert ask_across_a_stall(bare, cluster) != 200
    bare.wait_for_line("cause: ray_timeout")
    assert "RayChannelTimeoutError" in bare.stdout + bare.stderr
    bare.stop()

    guarded = real_guard.serve(*words, model=real.gpt2, env=cluster.env)
    guarded.wait_until_serving(timeout=START_TIMEOUT)
    assert guarded.said("RAY_CGRAPH_get_timeout")
    assert ask_across_a_stall(guarded, cluster) == 200
    assert not guarded.said("cause:")


@on_releases("0.10.2")
def test_an_engine_that_vanishes_under_load_comes_back_lighter_and_takes_the_same_requests(real, real_guard):
    video = ("--media-io-kwargs", '{"video": {"num_frames": -1}}')
    running = real_guard.serve(*real.ARGS, "-tp", "2", *video, model=real.gpt2)
    running.wait_until_serving(timeout=START_TIMEOUT)
    with load(running.url, clients=8) as flowing:
        assert flowing.wait(START_TIMEOUT)
        engine_of(running).kill()
        running.wait_for_line("cause: silent_death")
    running.wait_until_serving(2, START_TIMEOUT)
    status = running.status()
    assert status["degraded"]
    assert video[1] in psutil.Process(status["vllm_pid"]).cmdline()
    assert running.complete(prompt=[100] * 1020, ignore_eos=True).json()["usage"]["total_tokens"] == 1024


@on_releases("0.8.1")
def test_a_worker_that_vanishes_while_loading_gets_one_retry(real, real_guard):
    running = real_guard.serve(*real.ARGS, "-tp", "2", model=real.gpt2)
    loading = re.compile(r"VllmWorker rank=1 pid=(\d+)\).* rank 1 in world size 2")
    seen = []
    for start in (1, 2):
        running.wait_until(lambda: len(loading.findall(running.stdout)) > len(seen), "a worker", START_TIMEOUT)
        seen.append(running.tree())
        psutil.Process(int(loading.findall(running.stdout)[-1])).kill()
        assert "cause: silent_death at start" in running.wait_for_line("vguard: cause:", start, START_TIMEOUT)
    assert running.wait() == 75
    assert running.said("dmesg")
    wait_for(lambda: not any(is_running(process) for tree in seen for process in tree), "nothing to be left")
