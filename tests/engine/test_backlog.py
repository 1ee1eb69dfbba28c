"""What is scanned and what is skipped, with made-up costs and a made-up clock."""

from hypothesis import given
from hypothesis import strategies as st

from tests.diagnosis.logs import OOM, SERVING, as_bytes, crash
from vguard.diagnosis.scanner import LogScanner
from vguard.engine.backlog import ALLOWANCE, KEPT, PIECE, RESERVE, SECONDS_PER_BYTE, SHARE_OF_TIME, Backlog

PLAIN, ERROR = b"x" * PIECE, b"ValueError".ljust(PIECE)


class Stream:
    def __init__(self, megabytes_a_second):
        self.now, self.speed = 0.0, megabytes_a_second * 1e6
        self.backlog, self.fates = Backlog(self.now), []

    def pour(self, chunks, *, piles_up=True, pause=0.0):
        for chunk in chunks:
            self.now += pause
            self.backlog.add(chunk, self.now, had_piled_up=piles_up)
            while due := self.backlog.take_due():
                self.fates.append(due)
                cost = len(due[0]) / self.speed * due[1]
                self.backlog.spend(cost)
                self.now += cost
        return self

    def skipped(self):
        return [chunk for chunk, scanned in self.fates if not scanned]


def test_however_slow_the_scanner_all_is_read_at_once_while_vllm_does_not_wait():
    stream = Stream(0.1).pour([PLAIN] * 1000, piles_up=False)
    assert (stream.skipped(), bool(stream.backlog)) == ([], False)


def test_a_flood_that_is_quick_to_scan_is_read_whole():
    stream = Stream(190).pour([PLAIN] * 40_000)
    assert (stream.skipped(), bool(stream.backlog)) == ([], False)


def test_a_burst_of_slow_lines_is_read_whole():
    stream = Stream(2).pour([ERROR * 4] * 10)
    assert all(scanned for _, scanned in (*stream.fates, *stream.backlog.take_rest()))


def test_an_error_in_the_middle_of_a_flood_is_read():
    stream = Stream(2).pour([*[PLAIN] * 1000, ERROR, ERROR, *[PLAIN] * 1000])
    assert len(stream.skipped()) > 1900
    assert ERROR not in stream.skipped()


def test_the_last_words_are_read_after_a_flood_of_errors():
    stream = Stream(2).pour([*[ERROR] * 1000, PLAIN, b"KeyError", PLAIN, b"Killed"])
    assert list(stream.backlog.take_rest())[-4:] == [
        (PLAIN, False),
        (b"KeyError", True),
        (PLAIN, True),
        (b"Killed", True),
    ]


def test_after_a_flood_lines_are_soon_read_at_once_again():
    stream = Stream(2).pour([ERROR] * 1000)
    assert stream.backlog
    assert not stream.pour([b"line\n"] * 500, piles_up=False, pause=0.02).backlog


@given(
    st.lists(st.tuples(st.sampled_from([PLAIN, ERROR, b"x", b"ERROR"]), st.integers(1, 200)), max_size=8),
    st.floats(0.5, 500),
)
def test_any_flood_keeps_its_order_and_costs_bounded_time_and_memory(runs, speed):
    chunks = [chunk for chunk, count in runs for _ in range(count)]
    stream = Stream(speed).pour(chunks)
    rest = list(stream.backlog.take_rest())
    assert [chunk for chunk, _ in stream.fates + rest] == chunks
    assert sum(len(chunk) for chunk, _ in rest) <= KEPT
    most = ALLOWANCE + RESERVE + PIECE / stream.speed + sum(map(len, chunks)) * SECONDS_PER_BYTE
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
