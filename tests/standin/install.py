"""Installs the stand-in as `vllm` in a virtual environment, and reads back what it recorded."""

import contextlib
import json
import os
import signal
import sys
import sysconfig
import venv
from pathlib import Path

import psutil

from tests.support import ROOT, wait_for


class StandIn:
    def __init__(self, home, version="0.35.0"):
        self.home = Path(home)
        venv.create(self.home, symlinks=True)
        self.bin = self.home / "bin"
        self.python, self.executable = self.bin / "python", self.bin / "vllm"
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(self.home)}))
        self.worker_base = self.site / "vllm/v1/worker/worker_base.py"
        self.install(version)

    def install(self, version):
        """Become this version of vLLM."""
        self.add_package("vllm", version)
        call = f"import sys\nsys.path.append({str(ROOT)!r})\nfrom tests.standin.server import main\n"
        call += f"main({str(self.home)!r}, {version!r}, "
        self.executable.write_text(f"#!{self.python}\n{call}sys.argv[1:])\n")
        self.executable.chmod(0o755)
        self.worker_base.parent.mkdir(parents=True, exist_ok=True)
        self.worker_base.write_text(Path(__file__).with_name("plugins.py").read_text())
        module = self.site / "vllm/entrypoints/openai/api_server.py"
        module.parent.mkdir(parents=True, exist_ok=True)
        module.write_text(f"{call}['serve', *sys.argv[1:]])\n")

    def add_package(self, name, version):
        for old in self.site.glob(f"{name}-*.dist-info"):
            (old / "METADATA").unlink()
            old.rmdir()
        info = self.site / f"{name}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (self.site / name).mkdir(exist_ok=True)
        (self.site / name / "__init__.py").touch()

    def script(self, *steps):
        (self.home / "script.json").write_text(json.dumps(steps))

    def release(self):
        (self.home / "released").touch()

    def crash(self, ending, start=None):
        (self.home / "ending.json").write_text(json.dumps(ending))
        os.kill((start or self.starts[-1])["pid"], signal.SIGUSR2)

    def records(self, name):
        path = self.home / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    @property
    def starts(self):
        """For each start: `argv` (after `serve`), `env`, `pid`, `children` (engine, workers, daemon), `shm_files`."""
        return self.records("starts.jsonl")

    @property
    def requests(self):
        """The completion requests that arrived: `path`, `body`."""
        return self.records("requests.jsonl")

    def wait_for_start(self, number):
        """The record of that start, counted from 1."""
        wait_for(lambda: len(self.starts) >= number, f"start {number} of the stand-in")
        return self.starts[number - 1]

    def living(self):
        """The processes that it recorded and that still run."""
        found = []
        listed = set(psutil.pids())  # a reused pid may name a thread, which psutil would take for its process
        for pid in (pid for start in self.starts for pid in (start["pid"], *start["children"]) if pid in listed):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if str(self.python) in process.cmdline():  # not a zombie, and not a reused pid
                    found.append(process)
        return found

    def clean_up(self):
        for process in self.living():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for path in (path for start in self.starts for path in start["shm_files"]):
            Path(path).unlink(missing_ok=True)


if __name__ == "__main__":
    print(StandIn(*sys.argv[1:]).executable)
