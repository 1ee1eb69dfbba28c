"""Real vLLM on real Ray, with several nodes on loopback."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.real.ray_nodes import Cluster, Memory
from tests.support import is_running, wait_for
from tests.support.real import START_TIMEOUT, titled
from vguard.cluster.ray_cluster import ray_obstacle
from vguard.core.failure import Cause
from vguard.launch.install import inspect_install
from vguard.launch.read import read_serve
from vguard.releases.known import NEWEST

# They share the second cluster; and a group is begun early, so that these long tests do not end the run alone.
pytestmark = [pytest.mark.real, pytest.mark.xdist_group("ray")]

ON_RAY = ("--distributed-executor-backend", "ray", "-tp", "2")
AUTOSCALING = """
cluster_name: test
max_workers: 2
provider: {type: external, module: ray_provider.Provider, disable_node_updaters: true,
           disable_launch_config_check: true}
head_node_type: head
available_node_types:
  head: {resources: {CPU: 1}, node_config: {}, min_workers: 0, max_workers: 0}
  gpu: {resources: {GPU: 1}, node_config: {}, min_workers: 0, max_workers: 2}
auth: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
idle_timeout_minutes: 5
"""


@pytest.fixture(scope="module")
def short_folder():
    """Ray's sockets lie deep below its temp folder, and a socket's path is limited."""
    folder = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def new_cluster(real, short_folder):
    clusters = []

    def make(name, **env):
        clusters.append(Cluster(real, short_folder / name, **env))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.clean_up()


@pytest.fixture(scope="module")
def check_other_cluster(real, short_folder):
    """A second cluster on this machine, with a job on it."""
    cluster = Cluster(real, short_folder / "other")
    try:
        cluster.start_head()
        yield cluster.start_bystander()
    finally:
        cluster.clean_up()


def answers(vguard, starts):
    vguard.wait_until_serving(starts, START_TIMEOUT)
    return vguard.complete().json()["usage"]["completion_tokens"] == 4


def cause(vguard, number):
    return vguard.wait_for_line("vguard: cause:", number, START_TIMEOUT).split()[2]


def obstacle(real, env):
    env = {**os.environ, **env}
    launch = read_serve(str(real.executable), ["m", *ON_RAY], env, NEWEST)
    return ray_obstacle(launch, inspect_install([str(real.executable)], env), None)


def test_a_shared_cluster_from_the_first_start_to_the_stop(
    real, real_guard, new_cluster, check_other_cluster, tmp_path
):
    cluster = new_cluster("shared")
    # With no canary, the node is lost between steps. During one, the broken connection is seen before Ray knows.
    env, options = {**real.QUICK, **cluster.env}, ["--canary", "0"]
    vguard = real_guard.serve(*real.ARGS, *ON_RAY, model=real.gpt2, env=env, options=options)

    # vguard comes first, then the head, then the second node.
    vguard.wait_for_line("to answer (Connection refused)")
    head = cluster.start_head()
    vguard.wait_for_line("1 of 2 GPUs, 1 node", timeout=START_TIMEOUT)
    check_bystander = cluster.start_bystander()
    assert vguard.stdout == ""
    node = cluster.start_node()
    assert answers(vguard, 1)
    assert obstacle(real, cluster.env).text.endswith("0 of 2 GPUs, 2 nodes, 2 more in use")

    (worker,) = node.processes("RayWorkerProc")
    worker.kill()
    assert cause(vguard, 1) == "ray_cluster"
    assert answers(vguard, 2)

    waits = len(vguard.said("1 of 2 GPUs, 1 node"))
    node.kill()
    assert cause(vguard, 2) == "ray_cluster"
    vguard.wait_for_line("1 of 2 GPUs, 1 node", waits + 1, START_TIMEOUT)
    memory = Memory(tmp_path / "cgroup")
    node = cluster.start_node(wrap=memory.wrap)
    assert answers(vguard, 3)
    assert vguard.status()["degraded"] == {}
    assert vguard.said("(0 of 5 spent)") == vguard.said(" spent)") != []

    (worker,) = node.processes("RayWorkerProc")
    with memory.full():
        wait_for(lambda: not is_running(worker), "Ray's memory monitor")
    assert cause(vguard, 3) == "host_oom"
    assert answers(vguard, 4)
    check_bystander()
    check_other_cluster()

    daemons, workers = (
        head.daemons() + node.daemons(),
        head.processes("RayWorkerProc") + node.processes("RayWorkerProc"),
    )
    assert vguard.stop() == 0
    wait_for(lambda: not any(map(is_running, workers)), "the workers to end")
    wait_for(lambda: obstacle(real, cluster.env) is None, "the placement group to be released")
    assert (len(workers), [is_running(daemon) for daemon in daemons]) == (2, [True] * 3)
    check_bystander()
    check_other_cluster()


@pytest.mark.thorough
def test_a_private_cluster_ends_with_its_engine_and_takes_no_other_along(
    real, real_guard, short_folder, check_other_cluster, tmp_path
):
    env = {"RAY_TMPDIR": short_folder / "own", "RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', **real.QUICK}
    env["RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES"] = 100_000_000
    memory = Memory(tmp_path / "cgroup")
    vguard = real_guard.serve(*real.ARGS, *ON_RAY, model=real.gpt2, env=env, wrap=memory.wrap)

    def whole_cluster():
        tree = vguard.tree()
        assert {"gcs_server", "raylet", "ray::DashboardAgent"} <= {process.name() for process in tree}
        return tree

    assert answers(vguard, 1)
    tree = whole_cluster()
    titled(vguard, "EngineCore")[0].kill()  # which leaves Ray's agents behind
    assert cause(vguard, 1) == "silent_death"
    assert answers(vguard, 2)
    assert list(filter(is_running, tree)) == []
    check_other_cluster()

    tree = whole_cluster()
    workers = [process for process in tree if "RayWorkerProc" in process.name()]
    with memory.full():
        wait_for(lambda: not all(map(is_running, workers)), "Ray's memory monitor")
    assert cause(vguard, 2) == "host_oom"
    assert answers(vguard, 3)

    tree += whole_cluster()
    assert vguard.stop() == 0
    assert list(filter(is_running, tree)) == []
    check_other_cluster()


def test_tokens_and_records_are_reported_as_what_they_are(real, new_cluster):
    cluster = new_cluster("token", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN="the token of this test")
    head = cluster.start_head(gpus=2)
    recorded = {**cluster.env, "RAY_ADDRESS": ""}
    assert obstacle(real, recorded) is None

    missing = {name: value for name, value in recorded.items() if name != "RAY_AUTH_TOKEN"}
    for env in (missing, {**recorded, "RAY_AUTH_TOKEN": "another"}, {**missing, "RAY_AUTH_MODE": "disabled"}):
        found = obstacle(real, env)
        assert (found.cause, found.timeout) == (Cause.ENVIRONMENT, 0), found
        assert "authentication token" in found.text

    head.kill()
    assert "may be stale" in obstacle(real, recorded).text


@pytest.mark.thorough
@pytest.mark.parametrize("version", ["0", "1"], ids=["first autoscaler", "second autoscaler"])
def test_a_cluster_with_an_autoscaler_is_not_waited_for(real, new_cluster, version):
    cluster = new_cluster(f"grow{version}", RAY_enable_autoscaler_v2=version, PYTHONPATH=str(Path(__file__).parent))
    if version == "1":
        cluster.env["RAY_CLOUD_INSTANCE_ID"] = "head"  # as Ray's launcher sets it
    config = cluster.folder / "cluster.yaml"
    config.write_text(AUTOSCALING)
    cluster.start_head("--autoscaling-config", config, gpus=0)
    wait_for(lambda: "it may grow once vLLM asks" in obstacle(real, cluster.env).text, "the autoscaler's first report")
