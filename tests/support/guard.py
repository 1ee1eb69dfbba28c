"""Runs the real `vguard` command in a test's own folder."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import free_port, is_running, wait_for

VGUARD = str(Path(sys.executable).with_name("vguard"))


class Running:
    """One `vguard serve` or `vguard run`, with its output in files."""

    def __init__(self, guard, command, env, port, **popen):
        self.guard, self.port = guard, port
        stem = guard.folder / f"vguard-{len(guard.running)}"
        self.out_path, self.err_path = stem.with_suffix(".out"), stem.with_suffix(".err")
        with open(self.out_path, "ab") as out, open(self.err_path, "ab") as err:
            popen = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": guard.folder, **popen}
            self.process = subprocess.Popen(command, env=env, **popen)
        self.pid = self.process.pid
        self.url = f"http://127.0.0.1:{port}"
        self.client = httpx.Client(base_url=self.url, trust_env=False, timeout=60, verify=False)

    @property
    def stdout(self):
        return self.out_path.read_text(errors="replace")

    @property
    def stderr(self):
        return self.err_path.read_text(errors="replace")

    @property
    def lines(self):
        """vguard's own lines."""
        return [line for line in self.stderr.split("\n")[:-1] if line.startswith("vguard:")]

    def said(self, text):
        return [line for line in self.lines if text in line]

    def wait_until(self, condition, what, timeout=60):
        """Like `wait_for`, but fails at once if vguard ends first."""

        def check():
            ended = self.process.poll() is not None
            if not (value := condition()) and ended:
                pytest.fail(f"vguard exited with {self.process.returncode} before {what}")
            return value

        return wait_for(check, what, timeout)

    def wait_for_line(self, text, count=1, timeout=60):
        self.wait_until(lambda: len(self.said(text)) >= count, f"line {count} with {text!r}", timeout)
        return self.said(text)[count - 1]

    def wait_until_serving(self, count=1, timeout=60):
        """Until vguard has seen vLLM answer for the `count`th time."""
        self.wait_for_line("vguard: serving", count, timeout)

    def complete(self, **body):
        return self.client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 4, **body})

    def status(self, *options):
        return json.loads(self.guard.run(*options, "status", "--json").stdout)

    def tree(self):
        """Every process below vguard."""
        return psutil.Process(self.pid).children(recursive=True)

    def wait(self, timeout=60):
        return self.process.wait(timeout)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def clean_up(self):
        self.client.close()
        if self.process.poll() is None:
            tree = self.tree()
            keepers = [process for process in tree if _is_keeper_of(self.pid, process)]
            self.process.kill()
            self.process.wait()
            # A keeper ends its tree; what is left after it is a fault, but must not outlive the test.
            deadline = time.monotonic() + 10
            while any(map(is_running, keepers)) and time.monotonic() < deadline:
                time.sleep(0.02)
            for process in tree:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        print(f"--- vguard's stdout\n{self.stdout[-6000:]}\n--- vguard's stderr\n{self.stderr[-6000:]}")


def _is_keeper_of(pid, process):
    with contextlib.suppress(psutil.Error):
        return process.ppid() == pid and "KEEPER" in " ".join(process.cmdline())


class Guard:
    def __init__(self, folder, vllm=None):
        self.folder, self.running = folder, []
        self.state_dir = folder / "state"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("VGUARD_")}
        self.env["VGUARD_STATE_DIR"] = str(self.state_dir)
        # Without cached bytecode, each start of vguard would compile it again.
        self.env.pop("PYTHONDONTWRITEBYTECODE", None)
        if vllm:
            self.env["VGUARD_VLLM"] = str(vllm)

    def environment(self, env):
        """The test's environment with `env` on top; None removes a variable."""
        return {name: str(value) for name, value in {**self.env, **(env or {})}.items() if value is not None}

    def run(self, *words, env=None, wrap=(), **run):
        """A command that ends by itself."""
        run = {"capture_output": True, "text": True, "timeout": 120, "cwd": self.folder, **run}
        return subprocess.run([*wrap, VGUARD, *map(str, words)], env=self.environment(env), **run)

    def start(self, *words, env=None, wrap=(), port=None, **popen):
        """`vguard WORDS` in the background, behind the command `wrap`."""
        running = Running(self, [*wrap, VGUARD, *map(str, words)], self.environment(env), port or 8000, **popen)
        self.running.append(running)
        return running

    def serve(self, *args, options=(), model="some/model", port=None, **start):
        """`vguard OPTIONS serve MODEL ARGS` on a free loopback port."""
        port = port or free_port()
        return self.start(*options, "serve", model, "--host", "127.0.0.1", "--port", port, *args, port=port, **start)

    def clean_up(self):
        for running in self.running:
            running.clean_up()
