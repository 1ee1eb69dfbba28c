"""Random faults, signals and stops at random moments against the stand-in, with the promises checked after each."""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil

from tests.standin.endings import ENGINE_BUG, GPU_OOM
from tests.support import free_port, is_running, wait_for

HANG_TIMEOUT = 4
HOPELESS = ("--no-enable-chunked-prefill", "--max-num-batched-tokens=512", "--max-model-len=1024")
OPTIONS = ("--max-restarts", "1000", "--stable-after", "0.01", "--stop-timeout", "3", "--hang-timeout", HANG_TIMEOUT)
DAMAGE = {"engine": 5, "worker": 4, "server": 5, "traceback": 4, "term": 2, "health": 1, "freeze": 0.5, "restart": 2}
HARMLESS = {"sigusr1": 1, "pause": 1, "keeper": 1, "chatter": 1, "daemon": 1, "reset": 1}
HELPERS = {"--standby": "standby_child", "--shield": "vguard.shield.proxy.process"}  # and a word of their command lines
STOPS = {"SIGTERM": 1, "SIGINT": 1, "twice": 1, "SIGKILL": 1, "give up": 0.5, "refusal": 0.5}


def heap_memory(pid):
    """Unlike the proportional size, this does not move with what other processes share."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


class Soak:
    """The first half has no stops, so that one vguard, with `extras`, lives long enough to show a leak.

    Each later one has --standby, --shield, both or neither.
    """

    def __init__(self, guard, standin, seed, extras=()):
        self.guard, self.standin, self.random, self.extras = guard, standin, random.Random(seed), extras
        self.runs = Counter()  # of vguard, by their extras
        self.port = free_port()
        self.done, self.helpers_killed = Counter(), 0
        self.memory = []  # of each settled moment in the first half
        standin.script({"daemon": True, "plugin": "chatter", "lines": GPU_OOM["log"]})

    def run(self, count):
        self.launch()
        self.settle()
        for option in self.extras:  # at least once, whatever is drawn
            self.harmless(option)
        while (done := self.done.total()) < count:
            kinds = {**DAMAGE, **HARMLESS, **(STOPS if done >= count / 2 else {})}
            kinds |= dict.fromkeys(self.extras, 3)
            kind = self.pick(kinds)
            if kind in HARMLESS or kind in HELPERS:
                self.harmless(kind)
            elif kind in STOPS:
                self.stop(kind)
            else:
                self.damage(kind)
                if self.random.random() < 0.4:  # another, in the middle of the recovery
                    time.sleep(self.random.uniform(0, 0.5))
                    kind = self.pick(
                        {key: kinds[key] for key in ("engine", "server", "restart", *STOPS) if key in kinds}
                    )
                    (self.stop if kind in STOPS else self.damage)(kind)
            self.settle()
            if done < count / 2:
                self.memory.append(heap_memory(self.running.pid))
        self.stop("SIGTERM", again=False)
        assert not [path for path in self.guard.state_dir.rglob("*") if path.name.startswith(".")]

    def pick(self, weights):
        [kind] = self.random.choices(list(weights), list(weights.values()))
        self.done[kind] += 1
        return kind

    def launch(self, *options):
        self.runs[" ".join(self.extras) or "neither"] += 1
        self.running = self.guard.serve("-tp", "2", options=(*OPTIONS, *self.extras, *options), port=self.port)
        self.damaged, self.doomed, self.descriptors = set(), None, None
        # Until vguard has its handlers, a signal ends it as it would any program.
        self.first_start = len(self.standin.starts)
        self.standin.wait_for_start(self.first_start + 1)

    def living(self, pid):
        return next((process for process in self.standin.living() if process.pid == pid), None)

    def damage(self, kind):
        start = self.standin.starts[-1]
        pid = {"engine": start["children"][0], "freeze": start["children"][0], "worker": start["children"][1]}
        victim = self.living(pid.get(kind, start["pid"]))
        with contextlib.suppress(psutil.NoSuchProcess):
            if kind == "restart":
                assert self.guard.run("restart").returncode == 0
                return
            if victim is None:
                return
            self.doomed = start["pid"]
            self.damaged.add((start["pid"], *start["children"]))
            if kind in ("traceback", "health"):
                ending = self.random.choice([GPU_OOM, ENGINE_BUG])
                self.standin.crash({**ending, "ends": "never" if kind == "health" else "exit 0"})
            else:
                victim.send_signal({"term": signal.SIGTERM, "freeze": signal.SIGSTOP}.get(kind, signal.SIGKILL))

    def harmless(self, kind):
        start = self.standin.starts[-1]
        top = self.living(start["pid"])
        if kind == "sigusr1":
            self.running.process.send_signal(signal.SIGUSR1)
        elif kind == "pause":
            self.running.process.send_signal(signal.SIGSTOP)
            time.sleep(self.random.choice([0.05, 0.2, 0.5, HANG_TIMEOUT + 1]))
            self.running.process.send_signal(signal.SIGCONT)
        elif kind == "keeper" and top.ppid() != self.running.pid:
            said = len(self.running.said("keeper process"))
            top.parent().kill()
            self.running.wait_for_line("keeper process", said + 1)
        elif kind == "chatter":
            self.running.client.get("/say", headers={"Connection": "close"})
            # Each look at the log brings a probe, so by the second vguard has made up its mind.
            probes = self.running.stdout.count("GET /health ")
            self.running.wait_until(
                lambda: self.running.stdout.count("GET /health ") >= probes + 2 or self.standin.starts[-1] != start,
                "two probes",
            )
        elif kind == "daemon" and (daemon := self.living(start["children"][-1])):
            daemon.kill()
        elif kind == "reset":
            assert self.guard.run("reset").returncode == 0
        elif kind in HELPERS:
            self.kill_helper(kind, start)
        self.settle()
        assert self.standin.starts[-1] == start, f"{kind} cost a healthy engine its life"

    def kill_helper(self, option, start):
        # A start that came from the standby keeps its command line, and so do the children that it forked.
        serving = {start["pid"], *start["children"]}
        for process in self.running.tree():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.pid not in serving and HELPERS[option] in " ".join(process.cmdline()[:3]):
                    process.kill()
                    self.helpers_killed += 1

    def stop(self, kind, again=True):
        if kind in ("give up", "refusal"):
            self.stop("SIGTERM", again=False)
            self.fail(kind)
        else:
            self.end(kind)
        if again:
            self.extras = tuple(option for option in HELPERS if self.random.random() < 0.5)
            self.launch()

    def fail(self, kind):
        """A run of vguard that must end by itself."""
        if kind == "refusal":
            starts = len(self.standin.starts)
            assert self.guard.serve(*HOPELESS, options=self.extras, port=self.port).wait() == 78
            assert len(self.standin.starts) == starts
            return
        self.launch("--max-restarts", "0")
        self.settle()
        tree = self.running.tree()
        self.damage(self.random.choice(["engine", "worker", "server", "traceback"]))
        assert self.running.wait() == 75, self.running.stderr[-2000:]
        self.check_nothing_is_left(tree)

    def end(self, kind):
        process, tree = self.running.process, self.running.tree()
        for name in ("SIGTERM", "SIGINT") if kind == "twice" else (kind,):
            process.send_signal(signal.Signals[name])
        assert self.running.wait() == (-signal.SIGKILL if kind == "SIGKILL" else 0), self.running.stderr[-2000:]
        if kind != "SIGKILL":
            assert self.standin.living() == []
        self.check_nothing_is_left(tree)

    def check_nothing_is_left(self, tree):
        wait_for(lambda: not any(map(is_running, tree)) and not self.standin.living(), "every process to end")
        self.check_files(self.standin.starts)

    def settle(self):
        """Until one healthy start serves, and nothing is left of the others."""

        def serves():
            start = self.standin.starts[-1]
            status = self.guard.state_dir / str(self.port) / "status.json"
            with contextlib.suppress(httpx.HTTPError, OSError):
                text = status.read_text()
                shown = '"state": "serving"' in text and f'"vllm_pid": {start["pid"]}' in text
                return start["pid"] != self.doomed and shown and self.ask() and self.standin.starts[-1] == start

        self.running.wait_until(serves, "a healthy start")
        *old, current = self.standin.starts
        assert {process.pid for process in self.standin.living()} <= {current["pid"], *current["children"]}
        self.check_files(old[-5:])
        assert len(self.running.said("vguard: cause:")) <= len(self.damaged), "a healthy engine was restarted"
        assert not self.running.said("does not stop vLLM"), self.running.said("does not stop vLLM")
        guard = psutil.Process(self.running.pid)
        # A probe, a write of the status and the watch on each process come and go.
        self.descriptors = self.descriptors or guard.num_fds() + 10 + 5 * len(self.extras)
        wait_for(lambda: guard.num_fds() <= self.descriptors, "descriptors to be closed", 10)
        wait_for(lambda: len(guard.children()) <= 4 + len(self.extras), "children to be reaped", 10)

    def ask(self):
        body = {"max_tokens": 1}
        return self.running.client.post(
            "/v1/completions", json=body, timeout=1, headers={"Connection": "close"}
        ).is_success

    def check_files(self, starts):
        paths = [path for start in starts for path in start["shm_files"]]
        if self.running.process.poll() is not None:  # the folder of the shield's private socket
            paths += [Path(word[6:]).parent for start in starts for word in start["argv"] if word.startswith("--uds=")]
        wait_for(
            lambda: not any(map(os.path.exists, paths)), f"the removal of {[p for p in paths if Path(p).exists()]}", 10
        )
