"""Which cluster a launch will use, and what is made of its answers. Real Ray is in tests/real/test_ray.py."""

import json
import os
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import free_port
from vguard.cluster.ray_cluster import RayTarget, find_target, gpus_needed, is_private, judge, ray_obstacle
from vguard.cluster.ray_deaths import ask_for_deaths
from vguard.cluster.ray_probe import count
from vguard.cluster.ray_query import ActorDeath, RayReport, ask, read_report
from vguard.core.failure import Cause, Diagnosis
from vguard.diagnosis.ray_evidence import ray_may_know_more, with_ray_evidence
from vguard.launch.install import inspect_install
from vguard.launch.read import read_serve
from vguard.messages import MARK
from vguard.releases.known import NEWEST

HEAD = RayTarget("10.0.0.1:6379")
RAY = "--distributed-executor-backend ray -tp 2"


@pytest.fixture
def launch(tmp_path):
    def read(words=RAY, **env):
        return read_serve("vllm", ["m", *words.split()], {"RAY_TMPDIR": str(tmp_path), **env}, NEWEST)

    return read


@pytest.fixture
def record(tmp_path):
    (tmp_path / "ray").mkdir()
    return tmp_path / "ray/ray_current_cluster"


def install_of(standin, ray=None):
    """The stand-in's installation, with a `ray` package that has this source."""
    if ray is not None:
        standin.add_package("ray", "2.61.0")
        (standin.site / "ray/__init__.py").write_text(ray)
    return inspect_install([str(standin.executable)], {})


@pytest.fixture
def listening():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_the_variable_comes_before_the_record_and_the_record_before_a_private_cluster(launch, record):
    assert is_private(launch(), 8)
    record.write_text("10.0.0.2:6379\n")
    assert find_target(launch()) == find_target(launch(RAY_ADDRESS="")) == RayTarget("10.0.0.2:6379", str(record))
    assert find_target(launch(RAY_ADDRESS=HEAD.address)) == HEAD
    assert not is_private(launch(), 8)
    assert is_private(launch(RAY_ADDRESS="local"), 8)
    assert not is_private(launch("-tp 2", RAY_ADDRESS="local"), 8)


def test_the_record_is_looked_for_under_tmpdir(record, tmp_path):
    record.write_text(HEAD.address)
    assert find_target(read_serve("vllm", ["m"], {"TMPDIR": str(tmp_path)}, NEWEST)).record == str(record)


def test_a_record_that_is_a_pipe_does_not_block(launch, record):
    os.mkfifo(record)
    assert find_target(launch()).address == ""


@pytest.mark.parametrize(
    ("words", "needed"),
    [
        ("-tp 8 -pp 2", 16),
        ("-tp 2 -dp 4", 8),
        ("-tp 2 -dp 4 -dpl 1", 2),
        ("-tp 2 -dp 4 --data-parallel-rank 3", 2),
        ("-tp 2 -dp 4 -dpl 1 --data-parallel-backend ray", 8),
    ],
)
def test_gpus_needed(launch, words, needed):
    assert gpus_needed(launch(words)) == needed


def test_a_short_cluster_is_waited_for_with_its_numbers():
    obstacle = judge(HEAD, RayReport(nodes=3, gpus=12, free_gpus=12), 16)
    assert obstacle.text == "GPUs in the Ray cluster at 10.0.0.1:6379: 12 of 16 GPUs, 3 nodes"
    assert (obstacle.cause, obstacle.timeout, obstacle.certain) == (Cause.RAY_CLUSTER, 1800, True)
    assert judge(HEAD, RayReport(nodes=4, gpus=16, free_gpus=16), 16) is None


def test_gpus_that_an_old_placement_group_holds_are_waited_for():
    obstacle = judge(HEAD, RayReport(nodes=1, gpus=4, free_gpus=1), 2)
    assert obstacle.text.endswith("1 of 2 GPUs, 1 node, 3 more in use")
    assert "placement-groups" in obstacle.advice


def test_a_cluster_that_grows_on_demand_is_not_waited_for():
    short = judge(HEAD, RayReport(nodes=1, autoscales=True), 8)
    held = judge(HEAD, RayReport(nodes=2, gpus=8, autoscales=True), 8)
    assert [(each.timeout, each.certain) for each in (short, held)] == [(0, False), (30, False)]


@pytest.mark.parametrize(
    ("resource", "is_left"),
    [
        *((kind, True) for kind in ("TPU", "NPU", "neuron_cores", "RBLN", "MLU", "accelerator_type:new")),
        ("node:10.0.0.1", False),
    ],
)
def test_a_cluster_of_other_accelerators_is_left_to_vllm(resource, is_left):
    report = RayReport(**count([{"Alive": True, "Resources": {"CPU": 8.0, resource: 8.0}}], {})._asdict())
    assert (judge(HEAD, report, 8) is None) == is_left


def test_a_machine_that_has_not_joined_waits_though_the_gpus_are_there():
    assert "this machine to join" in judge(HEAD, RayReport(nodes=2, gpus=8, free_gpus=8, has_local_node=False), 8).text


def test_text_from_a_record_or_from_ray_stays_text():
    obstacle = judge(RayTarget("\x1b[2J:1", "/tmp/\n"), RayReport("unreachable", "no\x07 way\nsecond line"), 2)
    assert (obstacle.text + obstacle.advice).isprintable()


def test_a_private_cluster_that_cannot_be_large_enough_waits_for_ray_start(launch, standin):
    install = install_of(standin, "def init(): pass")
    assert "1 of 2 GPUs" in ray_obstacle(launch(), install, 1).text
    assert ray_obstacle(launch(RAY_ADDRESS="local"), install, 1).timeout == 0
    assert [ray_obstacle(launch(), install, gpus) for gpus in (2, 0, None)] == [None] * 3
    assert ray_obstacle(launch(RAY_OVERRIDE_RESOURCES='{"GPU": 2}'), install, 1) is None


def test_a_missing_package_is_named_only_if_the_launch_needs_it(launch, standin):
    obstacle = ray_obstacle(launch(), install_of(standin), 8)
    assert (obstacle.cause, obstacle.timeout) == (Cause.ENVIRONMENT, 0)
    assert "pip install ray" in obstacle.advice
    assert ray_obstacle(launch("-tp 2"), install_of(standin), 8) is None


def test_rays_temp_folder_on_the_path_is_not_the_package(launch, standin, record, tmp_path):
    assert ask(launch(PYTHONPATH=str(tmp_path)), install_of(standin), None, 60).trouble == "package"


def test_a_stale_record_is_named_with_its_file(launch, standin, record):
    address = f"127.0.0.1:{free_port()}"
    record.write_text(address)
    install = install_of(standin, "def init(): pass")
    stale, asked_for = (ray_obstacle(launch(**env), install, 8) for env in ({}, {"RAY_ADDRESS": address}))
    assert f"the record of it in {record} may be stale" in stale.text
    assert asked_for.text == f"the Ray cluster at {address} to answer (Connection refused)"
    assert 0 < stale.timeout < asked_for.timeout


def test_a_ray_without_the_private_calls_is_asked_through_the_public_ones(launch, standin, listening):
    source = """
def init(address, log_to_driver): print("noise without an end of line", end="")
def nodes(): return [{"Alive": alive, "Resources": {"GPU": 4.0}} for alive in (True, False)]
def available_resources(): return {"GPU": 1.5}
"""
    assert ask(launch(), install_of(standin, source), listening, 60) == RayReport(nodes=1, gpus=4, free_gpus=1)


@pytest.mark.parametrize("source", ["import os; os._exit(9)", "def init(**_): raise RuntimeError('odd')", "1 / 0"])
def test_a_fault_of_the_probe_does_not_keep_vllm_from_starting(launch, standin, listening, source):
    obstacle = ray_obstacle(launch(RAY_ADDRESS=listening), install_of(standin, source), 8)
    assert (obstacle.timeout, obstacle.certain) == (0, False)


def test_a_probe_that_hangs_is_ended(launch, standin, listening):
    install = install_of(standin, "import time; time.sleep(3600)")
    assert ask(launch(), install, listening, 1).trouble == "other"


values = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["RayTrouble", "kind", "detail"]), inner),
    max_leaves=8,
)


@given(st.text() | values.map(json.dumps))
def test_any_output_gives_a_report(text):
    assert isinstance(read_report(MARK + text.encode()), RayReport)


LOST = Diagnosis(Cause.RAY_CLUSTER, "serving", "a worker died")


@pytest.mark.parametrize(
    ("before", "kinds", "after"),
    [
        (Cause.RAY_CLUSTER, ["worker", "memory", "node"], Cause.HOST_OOM),
        (Cause.RAY_TIMEOUT, ["worker", "node"], Cause.RAY_CLUSTER),
        (Cause.NCCL_ERROR, ["worker"], Cause.NCCL_ERROR),
    ],
)
def test_what_ray_knows_outranks_a_symptom(before, kinds, after):
    deaths = [ActorDeath(kind, "w\x1b", "10.0.0.2", f"said of {kind}\nmore") for kind in kinds]
    diagnosis = with_ray_evidence(Diagnosis(before, "serving", "from the log"), deaths)
    assert diagnosis.cause == after
    assert diagnosis.evidence[0].text.startswith("Ray, on w\\x1b at 10.0.0.2: said of")


def test_a_private_clusters_log_counts_only_for_its_own_engine_and_for_an_actor(launch, standin, tmp_path):
    def cause(pid, line, since=0, diagnosis=LOST):
        logs = tmp_path / f"ray/session_2026-01-02_03-04-05_678901_{pid}/logs"
        logs.mkdir(parents=True, exist_ok=True)
        (logs / "raylet.out").write_text(f"Killing 1 worker(s), kill details:\n{line}\n")
        deaths = ask_for_deaths(launch(), install_of(standin), {41, 42}, since) if ray_may_know_more(diagnosis) else ()
        return with_ray_evidence(diagnosis, deaths).cause

    actor = "Selected to kill: (Actor(9b5b): job ID=01000000, task name=vllm_Worker_1_TP1:RayWorkerProc.__init__)"
    assert cause(142, actor) == Cause.RAY_CLUSTER
    assert cause(42, "Selected to kill: (Worker with no lease granted: pid=7)") == Cause.RAY_CLUSTER
    assert cause(42, actor, since=2**40) == Cause.RAY_CLUSTER
    assert cause(42, actor, diagnosis=Diagnosis(Cause.GPU_OOM, "serving", "")) == Cause.GPU_OOM
    assert cause(42, actor) == Cause.HOST_OOM
