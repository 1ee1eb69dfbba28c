"""One server under one kind of supervision, and the clients that keep it busy."""

import contextlib
import itertools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from scripts.bench.effort import real_vllm
from tests.nvml import Driver, build_library
from tests.support import free_port, is_running
from tests.support.guard import VGUARD
from vguard.host import procfs

PEER, PLAIN, FULL, SPARE = "standard-supervisor", "vguard", "vguard --standby --shield", "vguard --spare-gpus 2,3"
ARMS = (PEER, PLAIN, FULL, SPARE)
START_LIMIT = 300


def now():
    """The clock that a process's start time is on."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def born(pid):
    return procfs.read_stat(pid).born / os.sysconf("SC_CLK_TCK")


def cpu_seconds(processes):
    """From each process's CPU clock, which is far finer than the ticks in /proc."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def request_body(number):
    return {"prompt": f"Story {number}: once upon a time", "max_tokens": 4, "temperature": 0, "ignore_eos": True}


def until(condition, limit):
    deadline = now() + limit
    while not (value := condition()) and now() < deadline:
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, arm, words, vllm=None, env=None):
        self.arm, self.port, real = arm, free_port(), real_vllm()
        self.url = f"http://127.0.0.1:{self.port}"
        self._folder = tempfile.TemporaryDirectory(prefix="vguard-bench-")
        folder, self.vllm = self._folder.name, str(vllm or real.executable)
        self.words = [*map(str, words), "--host", "127.0.0.1", "--port", str(self.port)]
        serve = ["serve", *self.words]
        # Each fault is to meet a supervisor with no back-off pending, as after a day of serving.
        guard = [VGUARD, "--vllm", self.vllm, "--state-dir", folder, "--stable-after", "1", *arm.split()[1:]]
        command = [str(real.bin / PEER), self.vllm] if arm == PEER else guard
        env = {
            **os.environ,
            **(env or {}),
            "PATH": f"{real.bin}:{os.environ['PATH']}",
            "STANDARD_AUTO_INSTALL_REQ": "false",
            "SUPERVISOR_CONFIG_PATH": f"{folder}/supervisord.conf",
            "SUPERVISOR_SUPERVISORD_PIDFILE": f"{folder}/supervisord.pid",
        }
        self.lines = []  # of the supervisor, each with the time at which it came
        self.errors = []  # when vLLM logged each
        self.known = set()
        self.began = now()
        self.process = subprocess.Popen([*command, *serve], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        threading.Thread(target=self._read, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _read(self):
        for line in self.process.stdout:
            if line.startswith(b"vguard:") or b" spawned: " in line:
                self.lines.append((now(), line.decode(errors="replace")))
            elif b"ERROR" in line:
                self.errors.append(now())

    def command(self, *words):
        return [VGUARD, "--state-dir", self._folder.name, *words]

    def said(self, *texts, since=0):
        return next((at for at, line in self.lines if at >= since and any(text in line for text in texts)), None)

    def tree(self):
        with contextlib.suppress(psutil.Error):
            top = psutil.Process(self.process.pid)
            found = [top, *top.children(recursive=True)]
            self.known.update(found)
            return found
        return []

    def own_processes(self):
        """The supervisor and its helpers. vLLM is a grandchild of vguard, and of the peer too."""
        top = psutil.Process(self.process.pid)
        return [top, *top.children()]

    def find(self, title):
        """`EngineCore`, `Worker_TP1`, or `api` for the engine's parent. The oldest, which is the one that serves."""
        if title == "api":
            return self.find("EngineCore").parent()
        found = [process for process in self.tree() if is_running(process) and title in " ".join(process.cmdline()[:1])]
        return min(found, key=psutil.Process.create_time)

    def answers(self):
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health", trust_env=False).is_success

    def wait_until_ready(self, since=0):
        deadline = now() + START_LIMIT
        while not self.answers():
            if now() > deadline or self.process.poll() is not None:
                raise SystemExit(f"{self.arm} did not come up: {self.lines}")
            time.sleep(0.1)
        self.ready_at = now()
        prepared = ("standby ready", "spare ready")
        if self.arm in (FULL, SPARE) and not until(lambda: self.said(*prepared, since=since), START_LIMIT):
            raise SystemExit(f"no next start: {self.lines}")
        return self

    def close(self):
        self.tree()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        for process in self.known:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._folder.cleanup()


def gpt2_words(*more: object) -> list[object]:
    real = real_vllm()
    return [real.gpt2, *real.ARGS, *more]


@contextlib.contextmanager
def guarded_vllm() -> Iterator[Server]:
    """Serving under plain vguard. A stub driver with 8 GPUs gives vguard its NVML reader too."""
    with tempfile.TemporaryDirectory(prefix="vguard-bench-") as folder:
        driver = Driver(build_library(Path(folder)), Path(folder, "nvml.state"))
        driver.add(count=8)
        with Server(PLAIN, gpt2_words(), env=driver.env) as server:
            server.wait_until_ready()
            until(lambda: server.said("vguard: serving"), 10)
            yield server


class Load:
    """Clients that each ask for a few tokens, over and over, with no retry of their own."""

    def __init__(self, url, clients=4, pause=0.25, timeout=120):
        self.results = []  # when each request ended, and whether it was answered
        self.seconds = []  # that each took
        self._done, self._numbers = threading.Event(), itertools.count(100)
        self._client = httpx.Client(base_url=url, trust_env=False, timeout=timeout)
        self._threads = [
            threading.Thread(target=self._ask, args=(pause, index / clients), daemon=True) for index in range(clients)
        ]
        for thread in self._threads:
            thread.start()

    def _ask(self, pause, offset):
        self._done.wait(pause * offset)
        while not self._done.wait(pause):
            began = now()
            try:
                answered = self._client.post("/v1/completions", json=request_body(next(self._numbers))).is_success
            except httpx.HTTPError:
                answered = False
            self.seconds.append(now() - began)
            self.results.append((now(), answered))

    def first_answer(self, since):
        return next((at for at, answered in self.results if answered and at > since), None)

    def failures(self):
        return sum(not answered for _, answered in self.results)

    def stop(self):
        self._done.set()
        for thread in self._threads:
            thread.join()
        self._client.close()
