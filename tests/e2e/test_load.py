"""The figures in the status, and the warnings of overload and of a leak."""

import subprocess
import sys

import httpx
import pytest

from tests.deploy.listeners import Receiver
from tests.support import free_port
from tests.support.cgroup import cgroup, joining  # noqa: F401

# Runs vguard with periods of half a second for the judges that take minutes.
HURRIED = (
    sys.executable,
    "-c",
    "import runpy, sys; from vguard.policy import leak, overload; leak.PERIOD = overload.PERIOD = 0.5; "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')",
)
MIB = 2**20


def kinds(running):
    return [warning["kind"] for warning in running.status()["warnings"]]


@pytest.mark.lengthy
def test_an_overload_is_told_everywhere_and_restarts_nothing(guard, standin):
    standin.script({"plugin": "strained"})
    admin = f"127.0.0.1:{free_port()}"
    with Receiver() as receiver:
        options = ["--hang-timeout", 5, "--admin", admin, "--webhook", receiver.url]
        running = guard.serve("--gpu-memory-utilization", "0.8", options=options, wrap=HURRIED)
        running.wait_until_serving()
        running.client.post("/strain", json={"running": 64, "cache": 0.99})
        running.wait_until(lambda: (running.status()["load"] or {}).get("tokens_per_second"), "a rate of tokens")
        load = running.status()["load"]
        assert (load["running"], load["waiting"], load["kv_cache_used"], kinds(running)) == (64, 0, 0.99, [])

        running.client.post("/strain", json={"running": 12, "waiting": 38, "cache": 1, "preempts": 5})
        assert "raise --gpu-memory-utilization from 0.8" in running.wait_for_line("warning: overloaded: up to 38")
        running.wait_until(lambda: kinds(running) == ["overloaded"], "the status")
        assert 'vguard_warning{kind="overloaded"} 1' in httpx.get(f"http://{admin}/metrics", trust_env=False).text

        running.client.post("/strain", json={"waiting": 0, "preempts": 0})
        running.wait_until(lambda: receiver.events == ["warning", "warning_cleared"], "the webhook's two posts")
    running.wait_until(lambda: not kinds(running), "the status")
    assert (len(running.said("warning: overloaded")), len(standin.starts)) == (1, 1)


@pytest.fixture
def limited(cgroup, guard, standin):  # noqa: F811
    """vguard and the stand-in, with about 900 MiB of room under a real memory limit."""
    cgroup.write_text(str(1024 * MIB))
    swap = cgroup.with_name("memory.swap.max" if cgroup.name == "memory.max" else "memory.swappiness")
    if swap.exists():
        swap.write_text("0")
    standin.script({"plugin": "strained"})
    running = guard.serve("--max-num-seqs", "256", wrap=(*joining(cgroup), *HURRIED))
    running.wait_until_serving()
    return running


@pytest.mark.lengthy
def test_a_leak_is_foretold_and_shrinks_no_batches(limited):
    limited.client.post("/take", json={"mib": 2000, "per_second": 60})
    assert "that are left last" in limited.wait_for_line("warning: host_memory_growing")
    limited.wait_until_serving(2)
    (cause,) = limited.said("cause: host_oom while serving")
    assert cause.endswith("after a leak of host memory")
    assert (limited.status()["degraded"], kinds(limited)) == ({}, [])


@pytest.mark.lengthy
def test_a_cache_that_levels_off_and_the_page_cache_are_no_leak(cgroup, limited, standin):  # noqa: F811
    limited.client.post("/take", json={"mib": 160, "per_second": 30})
    limited.client.post("/take", json={"mib": 1500, "per_second": 150, "file": True})
    limited.wait_until(lambda: len(standin.records("taken.jsonl")) == 2, "both caches to fill")
    # The kernel kills the stand-in, whose score is the highest.
    subprocess.run([*joining(cgroup), sys.executable, "-c", "b'x' * 900 * 2**20"], timeout=60)
    limited.wait_until_serving(2)
    assert limited.said("cause: host_oom while serving")
    assert not limited.said("leak") + limited.said("host_memory_growing")
    assert "--max-num-seqs" in limited.status()["degraded"]
