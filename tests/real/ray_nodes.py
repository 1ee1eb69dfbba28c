"""Real Ray nodes on loopback, with logical GPUs. Each is ended by its own processes' ids, never by `ray stop`."""

import contextlib
import os
import subprocess

import psutil

from tests.support import free_port, is_running, wait_for
from tests.support.real import START_TIMEOUT

GIB = 2**30

# Answers each line with its actor's pid and count of calls, which a restart of either would change.
BYSTANDER = """
import os, sys, ray

@ray.remote(num_cpus=0)
class Counter:
    calls = 0
    def count(self):
        self.calls += 1
        return f"{os.getpid()} {self.calls}"

ray.init(log_to_driver=False)
counter = Counter.options(resources={"node:__internal_head__": 0.01}).remote()
for _ in sys.stdin:
    print("answer", ray.get(counter.count.remote()), flush=True)
"""


class Memory:
    """The cgroup files that Ray's memory monitor reads, so that a test can fill a node without using any memory."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "memory.max").write_text(f"{16 * GIB}\n")
        self.use(GIB)
        script = 'mount --bind "$0" /sys/fs/cgroup && exec "$@"'
        self.wrap = ["unshare", "--mount", "sh", "-c", script, str(folder)]

    def use(self, size):
        stat = f"anon {size}\nshmem 0\ninactive_file 0\nactive_file 0\n"
        for name, text in (("memory.current", f"{size}\n"), ("memory.stat", stat)):
            (self.folder / "next").write_text(text)
            (self.folder / "next").replace(self.folder / name)

    @contextlib.contextmanager
    def full(self):
        self.use(16 * GIB - 4096)
        try:
            yield
        finally:
            self.use(GIB)


class Node:
    def __init__(self, command, env, log):
        self.log = log
        with open(log, "wb") as output:
            self.process = psutil.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)

    def wait_until_up(self):
        def started():
            assert self.process.poll() is None, self.log.read_text()
            return "Ray runtime started" in self.log.read_text()

        wait_for(started, "a Ray node", START_TIMEOUT)
        return self

    def processes(self, title=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.process.pid and title in " ".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def daemons(self):
        return self.processes("gcs_server") + self.processes("raylet")

    def kill(self):
        if self.process.returncode is not None:  # once it is reaped, its session's number can go to another
            return
        while living := list(filter(is_running, self.processes())):
            for process in living:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, real, folder, **env):
        self.real, self.folder, self.nodes, self.jobs = real, folder, [], []
        folder.mkdir()
        self.port = free_port()
        self.env = {"RAY_TMPDIR": str(folder), "RAY_ADDRESS": f"127.0.0.1:{self.port}", **env}

    def start_head(self, *words, gpus=1):
        words = ["--head", "--port", self.port, "--include-dashboard=false", *words]
        return self._start([*words, "--ray-client-server-port", free_port()], gpus, ())

    def start_node(self, gpus=1, wrap=()):
        return self._start(["--address", self.env["RAY_ADDRESS"]], gpus, wrap)

    def _start(self, words, gpus, wrap):
        words = [*words, "--block", "--num-gpus", gpus, "--num-cpus", 1, "--node-ip-address", "127.0.0.1"]
        words += ["--object-store-memory", 80_000_000, "--disable-usage-stats", "--dashboard-agent-listen-port", 0]
        words += ["--min-worker-port", 0, "--max-worker-port", 0]
        command = [*wrap, str(self.real.bin / "ray"), "start", *map(str, words)]
        env = {**os.environ, **self.env, "PYTHONUNBUFFERED": "1"}
        del env["RAY_ADDRESS"]
        self.nodes.append(Node(command, env, self.folder / f"node-{len(self.nodes)}.log"))
        return self.nodes[-1].wait_until_up()

    def start_bystander(self):
        """Another user's job. Returns a check that it has run undisturbed so far."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        job = subprocess.Popen([self.real.python, "-c", BYSTANDER], env={**os.environ, **self.env}, **pipes)
        self.jobs.append(job)
        daemons, answers = self.nodes[0].daemons(), []

        def check():
            print(file=job.stdin, flush=True)
            # Ray tells every job of a lost node, on the same stream.
            answers.append(next(line for line in job.stdout if line.startswith("answer")).split()[1:])
            assert answers[-1] == [answers[0][0], str(len(answers))], answers
            assert len(daemons) == 2
            assert all(map(is_running, daemons))

        check()
        return check

    def clean_up(self):
        for job in self.jobs:
            job.kill()
            job.communicate()
        for node in self.nodes:
            node.kill()
