"""The wait for Ray as the user sees it, with a `ray` package that reads its nodes from a file."""

import socket

import pytest

from tests.support import free_port

ON_RAY = ("--distributed-executor-backend", "ray", "-tp", "2")

RAY = """
import os
def init(address, log_to_driver): pass
def nodes(): return [{"Alive": True, "Resources": {"GPU": 1}} for _ in os.listdir(os.environ["NODES"])]
def available_resources(): return {"GPU": len(nodes())}
"""


@pytest.fixture
def cluster(standin, tmp_path):
    """The environment for a cluster of one node. Each file in NODES is a node."""
    standin.add_package("ray", "2.61.0")
    (standin.site / "ray/__init__.py").write_text(RAY)
    (tmp_path / "nodes").mkdir()
    (tmp_path / "nodes/head").touch()
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as head:
        yield {"RAY_ADDRESS": f"127.0.0.1:{head.getsockname()[1]}", "NODES": tmp_path / "nodes"}


def test_it_waits_for_the_second_node_and_then_serves(guard, standin, cluster):
    vguard = guard.serve(*ON_RAY, env=cluster)
    vguard.wait_for_line("1 of 2 GPUs, 1 node")
    assert standin.starts == []
    (cluster["NODES"] / "second").touch()
    vguard.wait_until_serving()
    assert vguard.complete().status_code == 200


def test_the_wait_is_bounded_and_a_stop_ends_it(guard, standin, cluster):
    bounded = guard.serve(*ON_RAY, options=["--start-timeout", "1"], env=cluster)
    stopped = guard.serve(*ON_RAY, env=cluster)
    stopped.wait_for_line("1 of 2 GPUs")
    assert (bounded.wait(), stopped.stop(), standin.starts) == (75, 0, [])
    assert "1 of 2 GPUs, 1 node" in bounded.said("giving up")[0]


def test_the_wait_can_be_skipped(guard, cluster):
    env = {**cluster, "RAY_ADDRESS": f"127.0.0.1:{free_port()}"}
    guard.serve(*ON_RAY, options=["--skip-check", "ray-cluster"], env=env).wait_until_serving()


def test_without_the_package_no_start_is_tried(guard, standin):
    vguard = guard.serve(*ON_RAY)
    assert (vguard.wait(), standin.starts) == (78, [])
    assert vguard.said("pip install ray")
