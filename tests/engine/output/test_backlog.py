"""What is scanned and what is skipped, with made-up costs and a made-up clock."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.diagnosis.logs import OOM, SERVING, as_bytes, crash
from vguard.diagnosis.scanner import LogScanner
from vguard.engine.output.backlog import ALLOWANCE, CRASH_RESERVE, KEPT, PIECE, SECONDS_PER_BYTE, SHARE_OF_TIME, Backlog

PLAIN, ERROR = b"x" * PIECE, b"ValueError".ljust(PIECE)
CRASH = b"EngineCore encountered a fatal error.".ljust(PIECE)


class Stream:
    def __init__(self, scanning, skipping=math.inf):
        """The speeds are in MB/s."""
        self.now, self.speed, self.skipping = 0.0, scanning * 1e6, skipping * 1e6
        self.backlog, self.fates = Backlog(self.now), []

    def pour(self, chunks, *, piles_up=True, pause=0.0):
        for chunk in chunks:
            self.now += pause
            self.backlog.add(chunk, self.now, had_piled_up=piles_up)
            self.work_off(self.backlog.take_due())
        return self

    def end(self):
        self.work_off(self.backlog.take_rest())
        return self

    def work_off(self, pieces):
        for piece, scanned in pieces:
            self.fates.append((piece, scanned))
            cost = len(piece) / (self.speed if scanned else self.skipping)
            self.backlog.spend(cost, scanned=scanned)
            self.now += cost

    def skipped(self):
        return [chunk for chunk, scanned in self.fates if not scanned]


def test_however_slow_the_scanner_all_is_read_at_once_while_vllm_does_not_wait():
    stream = Stream(0.1).pour([PLAIN] * 1000, piles_up=False)
    assert (stream.skipped(), bool(stream.backlog)) == ([], False)


def test_a_flood_that_is_quick_to_scan_is_read_whole():
    stream = Stream(190).pour([PLAIN] * 40_000)
    assert (stream.skipped(), bool(stream.backlog)) == ([], False)


def test_a_burst_of_slow_lines_is_read_whole():
    assert Stream(2).pour([ERROR * 4] * 8).skipped() == []


def test_an_error_in_the_middle_of_a_flood_is_read():
    stream = Stream(2).pour([*[PLAIN] * 1000, ERROR, ERROR, *[PLAIN] * 1000])
    assert len(stream.skipped()) > 1900
    assert ERROR not in stream.skipped()


@pytest.mark.parametrize("skipping", [300, 30])
@pytest.mark.parametrize("after", [5, 1000])
@pytest.mark.parametrize("flood", [PLAIN, ERROR], ids=["plain", "errors"])
def test_no_flood_hides_a_crash_or_the_rest_of_its_traceback(flood, after, skipping):
    rest = b"KeyError: 7".ljust(PIECE)
    stream = Stream(2, skipping).pour([*[flood] * 3000, CRASH, rest, *[flood] * after]).end()
    assert {(CRASH, True), (rest, True), (flood, False)} <= set(stream.fates)


def test_a_diagnosis_reads_the_last_words_but_not_a_whole_backlog_of_errors():
    stream = Stream(0.5).pour([*[ERROR] * 1000, PLAIN, b"Killed"])
    began = stream.now
    assert stream.end().fates[-2:] == [(PLAIN, True), (b"Killed", True)]
    assert stream.now - began < 0.3


def test_after_a_flood_lines_are_soon_read_at_once_again():
    stream = Stream(2).pour([ERROR] * 1000)
    assert stream.backlog
    assert not stream.pour([b"line\n"] * 500, piles_up=False, pause=0.02).backlog


@given(
    st.lists(st.tuples(st.sampled_from([PLAIN, ERROR, CRASH, b"x", b"ERROR"]), st.integers(1, 200)), max_size=8),
    st.floats(0.5, 500),
)
def test_any_flood_keeps_its_order_and_costs_bounded_time_and_memory(runs, speed):
    chunks = [chunk for chunk, count in runs for _ in range(count)]
    stream = Stream(speed).pour(chunks)
    rest = list(stream.backlog.take_rest())
    assert [chunk for chunk, _ in stream.fates + rest] == chunks
    assert sum(len(chunk) for chunk, _ in rest) <= KEPT
    most = ALLOWANCE + CRASH_RESERVE + 2 * PIECE / stream.speed + sum(map(len, chunks)) * SECONDS_PER_BYTE
    assert stream.now * (1 - SHARE_OF_TIME) <= most


@given(st.integers(0, 3000), st.integers(1, 3000))
def test_skipping_keeps_the_line_numbers_and_never_takes_a_prompt_for_an_error(start, length):
    prompts = as_bytes([f"INFO 06-03 09:15:41 [logger.py:41] Received request 1: prompt: ' {OOM}'"] * 40)
    log = as_bytes(SERVING) + prompts + as_bytes(crash("KeyError: 7"))
    start += len(as_bytes(SERVING))
    scanner = LogScanner(one_start=True)
    scanner.feed(log[:start])
    scanner.skip(log[start : start + length])
    scanner.feed(log[start + length :])
    diagnosis = scanner.diagnose()
    assert diagnosis.cause == "engine_bug"
    assert log.splitlines()[diagnosis.evidence[0].line - 1].endswith(b"KeyError: 7")
