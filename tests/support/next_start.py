"""What the tests of standby, spare and reload share."""

import contextlib
import json
import os
import threading
from pathlib import Path

import httpx

from tests.support import wait_for


def status_of(running):
    """Read from the file, which costs no interpreter."""
    return json.loads(next(running.guard.state_dir.glob("*/status.json")).read_text())


def next_start(running):
    return status_of(running)["next_start"]


def serving_start(running, standin):
    """The stand-in's record of the start that serves."""
    return wait_for(
        lambda: next((each for each in standin.starts if each["pid"] == status_of(running)["vllm_pid"]), None),
        "the serving start's record",
    )


def priority(pid):
    return os.getpriority(os.PRIO_PROCESS, pid), int(Path(f"/proc/{pid}/oom_score_adj").read_text())


class Clients:
    """Each asks for one stream after another, with no retry."""

    def __init__(self, url, count=2, pause=0.02, **body):
        self.answers, self.failures, self._pause = [], [], pause
        self._body = {"prompt": "Once upon a time", "max_tokens": 12, "temperature": 0, "stream": True, **body}
        self._done, self._url = threading.Event(), f"{url}/v1/completions"
        self._threads = [threading.Thread(target=self._ask, daemon=True) for _ in range(count)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def _ask(self):
        with httpx.Client(trust_env=False, timeout=600, verify=False) as client:
            while not self._done.wait(self._pause):
                text = "the connection broke"
                with contextlib.suppress(httpx.HTTPError):
                    text = client.post(self._url, json=self._body).text
                is_whole = text.endswith("data: [DONE]\n\n") and '"error"' not in text
                (self.answers if is_whole else self.failures).append(text)

    def wait_for_more(self, timeout=60):
        """Until each client may have had one more answer."""
        enough = len(self.answers) + 2 * len(self._threads)
        wait_for(lambda: len(self.answers) >= enough or self.failures, "more answers", timeout)
        assert self.failures == []
