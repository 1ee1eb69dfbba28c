"""What vguard costs while nothing is wrong."""

import tempfile
import time
from pathlib import Path

import psutil

from scripts.bench import output, throughput
from scripts.bench.server import PEER, PLAIN, Load, Server, born, cpu_seconds, until
from tests.nvml import Driver, build_library

IDLE_SECONDS = 60
THROUGHPUT_SECONDS = 150  # for each trial
BUSY_SECONDS = 30


def own_processes(pid):
    """vguard, its keeper and its NVML reader: all but vLLM's tree."""
    guard = psutil.Process(pid)
    return [guard, *guard.children()]


def proportional_memory(pid):
    return sum(process.memory_full_info().pss for process in own_processes(pid))


def cpu_share(server, ours):
    """Of vguard, in all the CPU time that it and a saturated vLLM use."""
    everything, load = server.tree(), Load(server.url, pause=0)
    before = cpu_seconds(ours), cpu_seconds(everything)
    time.sleep(BUSY_SECONDS)
    share = (cpu_seconds(ours) - before[0]) / (cpu_seconds(everything) - before[1])
    load.stop()
    return share


def measure(real, trials):
    words, results = [real.gpt2, *real.ARGS], {"added": [], "start": []}
    with tempfile.TemporaryDirectory(prefix="vguard-bench-") as name:
        folder = Path(name)
        results["output"] = output.measure(folder, trials)
        # With a driver to read, vguard has its NVML process too.
        driver = Driver(build_library(folder), folder / "nvml.state")
        driver.add(count=8)
        servers = []
        try:
            for _ in range(trials):
                for server in servers:
                    server.close()
                servers = [guarded := Server(PLAIN, real, words, env=driver.env)]
                guarded.wait_until_ready()
                spawned = born(guarded.find("api").pid)
                results["added"].append(spawned - guarded.began)
                results["start"].append(guarded.ready_at - spawned)
            until(lambda: guarded.said("vguard: serving"), 10)
            ours = own_processes(guarded.process.pid)
            time.sleep(5)
            before = cpu_seconds(ours)
            time.sleep(IDLE_SECONDS)
            results["idle"] = (cpu_seconds(ours) - before) / IDLE_SECONDS
            results["memory"] = proportional_memory(guarded.process.pid) / 1e6
            results["throughput"] = throughput.measure(guarded, ours, THROUGHPUT_SECONDS * trials)
            results["cpu share"] = cpu_share(guarded, ours)

            servers.append(peer := Server(PEER, real, words))
            peer.wait_until_ready()
            wrapper = psutil.Process(peer.process.pid)
            results["peer memory"] = sum(one.memory_full_info().pss for one in (wrapper, *wrapper.children())) / 1e6
        finally:
            for server in servers:
                server.close()
    return results
