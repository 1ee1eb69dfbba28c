"""From a watcher's warning to the console and the reporters."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.policy.machine_run import Run
from tests.report.values import SERVING
from tests.support import console_lines
from vguard.core.status import Load, WarningKind
from vguard.launch.secrets import Scrubber
from vguard.report.reporter import Reporter
from vguard.report.webhook import webhook_body
from vguard.supervisor.journal import Journal
from vguard.watchers.base import Observations, WatchContext

SECRET = "swordfish-of-the-day"


class Outside(Reporter):
    def __init__(self):
        self.posts, self.lines, self.status = [], [], None
        self.watch = WatchContext(None, None, None, Observations(), None, None)
        store = SimpleNamespace(recent_incidents=lambda _: [], save_status=lambda _: None)
        self._journal = Journal("llama", store, [self], Scrubber(None, [SECRET]))

    def show(self, status):
        self.status = status

    def notify(self, notice):
        self.posts.append(webhook_body(notice, "llama", "host", 0))

    def turn(self, **changes):
        status = replace(SERVING, vllm_pid=7, load=Load(1, 2), warnings=tuple(self.watch.seen.warnings.values()))
        with console_lines(self.lines):
            self._journal.show(Run().state, replace(status, **changes))

    @property
    def events(self):
        return [(post["event"], post["warning"]["kind"]) for post in self.posts]


def test_a_warning_is_announced_once_while_its_figures_change_and_again_when_it_returns():
    outside = Outside()
    for text in ("38 wait", "38 wait", "41 wait"):
        outside.watch.set_warning(WarningKind.OVERLOADED, text)
        outside.turn()
    assert outside.lines == ["warning: overloaded: 38 wait"]
    assert [one.text for one in outside.status.warnings] == ["41 wait"]

    for text in (None, None, "9 wait"):
        outside.watch.set_warning(WarningKind.OVERLOADED, text)
        outside.turn()
    assert outside.events == [("warning", "overloaded"), ("warning_cleared", "overloaded"), ("warning", "overloaded")]


@pytest.mark.parametrize("end", [{"state": "restarting"}, {"vllm_pid": 8, "warnings": (), "load": None}])
def test_a_warning_ends_with_its_start(end):
    outside = Outside()
    outside.watch.set_warning(WarningKind.HOST_MEMORY_GROWING, "2 h are left")
    outside.turn()
    outside.turn(**end)
    assert (outside.status.warnings, outside.status.load) == ((), None)
    assert outside.events[1:] == [("warning_cleared", "host_memory_growing")]
    assert outside.posts[1]["text"].endswith("since that vLLM no longer serves")


def test_a_secret_in_a_warning_goes_nowhere():
    outside = Outside()
    outside.watch.set_warning(WarningKind.OVERLOADED, f"38 wait for {SECRET}")
    outside.turn()
    for told in (outside.lines, outside.posts, outside.status):
        assert "38 wait for" in str(told)
        assert SECRET not in str(told)
