"""The scanning thread, held up at will to put it behind the output."""

import threading
from unittest.mock import Mock

import pytest

from tests.diagnosis.client_text import BY_LOGGER
from tests.diagnosis.logs import OOM, SERVING, STARTING, as_bytes, crash, traffic, worker_error
from tests.support import wait_for
from vguard.core.failure import HostEvidence
from vguard.diagnosis.scanner import LogScanner
from vguard.engine.output import live_log
from vguard.engine.output.live_log import LiveLog

DIED = HostEvidence("serving", exit_status=1)
TRAFFIC = as_bytes(traffic(8000))  # about 1 MB


@pytest.fixture
def may_scan(monkeypatch):
    event, feed = threading.Event(), LogScanner.feed
    monkeypatch.setattr(LogScanner, "feed", lambda *arguments: event.wait() and feed(*arguments))
    yield event
    event.set()


@pytest.fixture
def log(may_scan):
    log = LiveLog()
    yield log
    log.close()


def test_a_stuck_scanner_holds_up_nobody_and_the_end_of_a_flood_is_scanned(log, may_scan, said):
    for _ in range(20):
        log.feed(TRAFFIC, 0)
    log.mark_serving()
    log.mark_alive(0)
    log.feed(as_bytes(crash(OOM)), 0)
    assert (log.alarms, log.figures.max_model_len, log.is_up) == (0, None, False)
    may_scan.set()
    diagnosis = log.diagnose(DIED, ended=True)
    assert (diagnosis.cause, diagnosis.evidence[0].line) == ("gpu_oom", 20 * 8000 + 5)
    assert sum("logs faster than can be read" in line for line in said) == 1


def test_serving_clears_the_errors_before_it_and_none_after_it(log, may_scan):
    log.feed(as_bytes(STARTING + worker_error(OOM)), 0)
    log.mark_serving()
    log.feed(as_bytes(worker_error("KeyError: 7")), 0)
    may_scan.set()
    assert log.diagnose(DIED, ended=True).cause == "engine_bug"


def test_work_counts_only_against_errors_that_the_watcher_knew_of(log, may_scan):
    alarmed = log.on_alarm = Mock()
    log.feed(as_bytes(SERVING), 0)
    log.mark_serving()
    log.feed(as_bytes(worker_error(OOM)), 0)
    log.mark_alive(log.alarms)
    may_scan.set()
    assert log.diagnose(DIED, ended=False).cause == "gpu_oom"
    alarmed.assert_called_once()
    log.mark_alive(log.alarms)
    assert log.diagnose(DIED, ended=False).cause == "silent_death"


def test_a_diagnosis_that_is_out_of_time_scans_only_the_end(log, may_scan, monkeypatch, said):
    monkeypatch.setattr(live_log, "CATCH_UP_SECONDS", 0)
    log.feed(TRAFFIC * 3 + as_bytes(crash(OOM)), 0)
    log.hurry()
    may_scan.set()
    assert log.diagnose(DIED, ended=True).cause == "gpu_oom"
    assert any("logs faster than can be read" in line for line in said)


def test_the_thread_ends_with_the_output_and_a_diagnosis_still_comes(log, may_scan):
    log.feed(as_bytes(SERVING + crash(OOM)), 0)
    log.close()
    assert not log.is_done
    may_scan.set()
    wait_for(lambda: log.is_done, "the end of the scan")
    assert log.is_up
    assert log.diagnose(DIED, ended=True).cause == "gpu_oom"


@pytest.mark.parametrize("fails", ["feed", "diagnose"])
def test_a_fault_of_the_scanner_is_reported_and_a_diagnosis_still_comes(log, may_scan, monkeypatch, said, fails):
    monkeypatch.setattr(LogScanner, fails, lambda *_: 1 / 0)
    may_scan.set()
    log.feed(as_bytes(SERVING), 0)
    diagnosis = log.diagnose(DIED, ended=False)
    assert (diagnosis.cause, diagnosis.phase) == ("silent_death", "serving")
    assert "ZeroDivisionError" in (said[0] if fails == "feed" else diagnosis.summary)


@pytest.mark.parametrize("prefixed", [True, False], ids=["process prefixes", "none, as in old releases"])
@pytest.mark.parametrize("in_a_hurry", [False, True])
def test_a_flood_after_a_crash_does_not_push_it_out(log, may_scan, monkeypatch, prefixed, in_a_hurry):
    def printed(lines):
        return as_bytes(lines if prefixed else [line.partition(") ")[2] or line for line in lines])

    may_scan.set()
    log.feed(printed(SERVING), 0)
    log.mark_serving()
    log.mark_alive(0)  # from now on, the flood's throughput lines prove nothing
    log.diagnose(DIED, ended=False)
    may_scan.clear()
    monkeypatch.setattr(live_log, "CATCH_UP_SECONDS", 0 if in_a_hurry else 60)
    for output in (TRAFFIC, printed(crash(OOM)), *[TRAFFIC] * 6):
        log.feed(output, 0)
    log.hurry()
    may_scan.set()
    diagnosis = log.diagnose(DIED, ended=True)
    assert (diagnosis.cause, diagnosis.evidence[0].line) == ("gpu_oom", len(SERVING) + 8000 + 5)


def test_a_request_id_whose_first_line_is_skipped_is_still_a_quotation(log, may_scan):
    log.feed(as_bytes(SERVING), 0)
    may_scan.set()
    log.mark_serving()
    log.diagnose(DIED, ended=False)
    may_scan.clear()
    log.feed(BY_LOGGER["request id"](["Shutting down FastAPI HTTP server." + " " * 5000] * 1000), 0)
    log.feed(as_bytes(crash(OOM)), 0)
    may_scan.set()
    assert log.diagnose(DIED, ended=True).cause == "gpu_oom"
