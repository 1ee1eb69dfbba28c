"""What vguard costs while nothing is wrong."""

import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from scripts.bench.server import BARE, PEER, PLAIN, Load, Server, born, now, until
from tests.nvml import Driver, build_library
from tests.support.guard import VGUARD

IDLE_SECONDS = 60
WINDOW = 3.0
LOG = (
    b'(APIServer pid=7) INFO:     192.0.2.7:50100 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
    * 20
    + b"(APIServer pid=7) INFO 06-03 09:15:30 [loggers.py:123] Engine 000: Avg prompt throughput: 5600.0 tokens/s, "
    b"Avg generation throughput: 21.0 tokens/s, Running: 9 reqs, Waiting: 0 reqs, GPU KV cache usage: 17.0%\n"
)


def own_processes(pid):
    """vguard, its keeper and its NVML reader: all but vLLM's tree."""
    guard = psutil.Process(pid)
    return [guard, *guard.children()]


def proportional_memory(pid):
    return sum(process.memory_full_info().pss for process in own_processes(pid))


def cpu_seconds(processes):
    """From each process's CPU clock, which is far finer than the ticks in /proc."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def requests_per_second(server):
    load = Load(server.url, clients=4, pause=0, tokens=8)
    time.sleep(WINDOW)
    until(lambda: len(load.results) >= 8, 60)
    results = list(load.results)
    load.stop()
    # The four run in step, so whole batches are timed.
    last = len(results) // 4 * 4 - 1
    return (last - 3) / (results[last][0] - results[3][0])


def output_speed(folder):
    path = folder / "log"
    path.write_bytes(LOG * (10**9 // len(LOG)))

    def seconds(command):
        began = now()
        ran = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if ran.returncode and b"vLLM exited with status 0" not in ran.stderr:  # to vguard, any exit is a failure
            raise SystemExit(ran.stderr.decode())
        return now() - began

    guard = [VGUARD, "--state-dir", folder, "--max-restarts", "0", "run", "--", "cat", path]
    pipe = ["sh", "-c", 'cat "$0" | cat', path]
    size = path.stat().st_size / 1e6
    return {"output": [size / seconds(guard) for _ in range(2)], "pipe": [size / seconds(pipe) for _ in range(3)]}


def measure(real, trials):
    words, results = [real.gpt2, *real.ARGS], {"added": [], "start": []}
    with tempfile.TemporaryDirectory(prefix="vguard-bench-") as name:
        folder = Path(name)
        results |= output_speed(folder)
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

            servers.append(bare := Server(BARE, real, words, env=driver.env))
            bare.wait_until_ready()
            for server in servers:
                requests_per_second(server)
            everything = guarded.tree()
            results["throughput"], our_cpu, all_cpu = [], 0, 0
            for _ in range(5 * trials):
                first = requests_per_second(bare)
                before, all_before = cpu_seconds(ours), cpu_seconds(everything)
                second, third = requests_per_second(guarded), requests_per_second(guarded)
                our_cpu += cpu_seconds(ours) - before
                all_cpu += cpu_seconds(everything) - all_before
                results["throughput"].append((second + third) / (first + requests_per_second(bare)))
            results["cpu share"] = our_cpu / all_cpu

            servers.append(peer := Server(PEER, real, words))
            peer.wait_until_ready()
            wrapper = psutil.Process(peer.process.pid)
            results["peer memory"] = sum(one.memory_full_info().pss for one in (wrapper, *wrapper.children())) / 1e6
        finally:
            for server in servers:
                server.close()
    return results
