"""Real vLLM on the CPU, as tests/cpu_vllm/install.sh installs it."""

import contextlib
import threading
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support import ROOT

RELEASES = (ROOT / "tests/cpu_vllm/releases.txt").read_text().split()  # oldest first
START_TIMEOUT = 400  # for one start, on a machine that is busy with other things


def on_releases(*versions, in_ci=(RELEASES[0], RELEASES[-1])):
    """Runs a test with `real` as each of these releases, by default all."""
    thorough = pytest.mark.thorough
    params = [pytest.param(version, marks=() if version in in_ci else thorough) for version in versions or RELEASES]
    return pytest.mark.parametrize("real", params, indirect=True)


class RealVllm:
    # Engine and workers skip their imports; for tests whose subject is not how processes are handled.
    QUICK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # noqa: RUF012
    ARGS_OF_EVERY_RELEASE = ("--dtype", "float32", "--enforce-eager", "--max-model-len", "1024")
    ARGS = (*ARGS_OF_EVERY_RELEASE, "--kv-cache-memory-bytes", "256M")

    def __init__(self, home):
        self.home = Path(home)
        self.bin = self.home / "bin"
        self.python, self.executable = self.bin / "python", self.bin / "vllm"
        self.smol = self.home / "models/smol"  # has a chat template
        self.gpt2 = self.home / "models/distilgpt2"  # its heads divide by two
        (info,) = self.home.glob("lib/python*/site-packages/vllm-*.dist-info")
        self.version = info.name.removeprefix("vllm-").removesuffix(".dist-info")
        if self.version in ("0.8.1", "0.9.0"):  # they lack the flag, and the plugin gives them the same size
            self.ARGS = self.ARGS_OF_EVERY_RELEASE


def titled(running, title):
    """The processes below one vguard whose title holds `title`: `EngineCore`, `Worker_TP1`."""
    found = []
    for process in running.tree():
        with contextlib.suppress(psutil.Error):
            if any(word.startswith("VLLM::") and title in word for word in process.cmdline()[:1]):
                found.append(process)
    return found


def engine_of(running):
    """Also in a release without titles, where it is the API server's one child apart from the resource tracker."""
    top = psutil.Process(running.status()["vllm_pid"])
    (engine,) = [each for each in titled(running, "EngineCore") if top in each.parents()] or _spawned_by(top)
    return engine


def workers_of(running):
    engine = engine_of(running)
    return [each for each in titled(running, "Worker") if engine in each.parents()] or _spawned_by(engine)


def _spawned_by(parent):
    return [child for child in parent.children() if "resource_tracker" not in " ".join(child.cmdline())]


@contextlib.contextmanager
def load(url, clients=2, max_tokens=200):
    """Keeps streams open to `url`, whatever happens to them. Yields an event that each chunk sets."""
    done, flowing = threading.Event(), threading.Event()

    def ask():
        body = {"prompt": "Once upon a time", "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        while not done.wait(0.05):
            request = httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False, timeout=20)
            with contextlib.suppress(httpx.HTTPError), request as answer:
                for _ in answer.raise_for_status().iter_raw():
                    flowing.set()
                    if done.is_set():
                        break

    threads = [threading.Thread(target=ask, daemon=True) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield flowing
    finally:
        done.set()
        for thread in threads:
            thread.join()
