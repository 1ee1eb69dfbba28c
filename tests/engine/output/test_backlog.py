"""What is queued for the scanner, and what is skipped."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.diagnosis.logs import OOM, SERVING, as_bytes, crash
from vguard.diagnosis.scanner import LogScanner
from vguard.engine.output.backlog import CAPACITY, PIECE, SPARED, Backlog, OutputPiece

FILLER = b"x" * (PIECE - 1) + b"\n"


def take_all(backlog):
    entries = []
    while backlog:
        entries.append(backlog.take())
    return entries


@given(st.lists(st.sampled_from([0, 1, "call"])))
def test_streams_and_calls_keep_their_order_of_arrival(kinds):
    backlog, expected = Backlog(), []
    for index, kind in enumerate(kinds):
        if kind == "call":
            expected.append(lambda: None)
            backlog.put_call(expected[-1])
        else:
            expected.append(OutputPiece(b"%d" % index, kind, None))
            backlog.put_output(b"%d" % index, kind)
    assert take_all(backlog) == expected


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from([FILLER, FILLER * 4, b"x", b"a\nb"]), st.integers(1, 60)), max_size=6))
def test_any_flood_keeps_its_end_and_its_line_count_in_bounded_memory(runs):
    backlog, chunks = Backlog(), [chunk for chunk, count in runs for _ in range(count)]
    for chunk in chunks:
        backlog.put_output(chunk, 0)
    pieces, whole = take_all(backlog), b"".join(chunks)
    kept = b"".join(piece.data for piece in pieces)
    assert whole.endswith(kept)
    assert min(len(whole), CAPACITY - 3 * PIECE) <= len(kept) <= CAPACITY
    assert sum(piece.skipped_lines or 0 for piece in pieces) + kept.count(b"\n") == whole.count(b"\n")


@settings(max_examples=50)
@given(st.lists(st.tuples(st.booleans(), st.integers(1, 40)), max_size=8))
def test_the_engines_pieces_are_skipped_last_and_keep_their_line_numbers(runs):
    backlog = Backlog(lambda data: b"engine" in data)
    writers = [b"engine" if is_engine else b"client" for is_engine, count in runs for _ in range(count)]
    for number, writer in enumerate(writers):
        backlog.put_output((b"%d %s " % (number, writer)).ljust(PIECE - 1) + b"\n", 0)
    pieces, kept = take_all(backlog), []
    for piece in pieces:
        kept.append((kept[-1] + 1 if kept else 0) + (piece.skipped_lines or 0))
        assert int(piece.data.split()[0]) == kept[-1]
    assert len(pieces) * PIECE <= CAPACITY + SPARED
    engines = [number for number, writer in enumerate(writers) if writer == b"engine"]
    assert set(engines[1 - SPARED // PIECE :]) <= set(kept)


def test_a_flood_pushes_out_neither_the_other_stream_nor_a_call():
    backlog = Backlog()
    backlog.put_output(b"Killed\n", 1)
    backlog.put_call(print)
    backlog.put_output(FILLER * 200, 0)
    killed, call, first, second, *_ = take_all(backlog)
    assert (killed, call) == (OutputPiece(b"Killed\n", 1, None), print)
    assert first.skipped_lines > 100 and second.skipped_lines is None


@given(st.integers(0, 3000), st.integers(1, 3000))
def test_skipping_keeps_the_line_numbers_and_never_takes_a_prompt_for_an_error(start, length):
    prompts = as_bytes([f"INFO 06-03 09:15:41 [logger.py:41] Received request 1: prompt: ' {OOM}'"] * 40)
    log = as_bytes(SERVING) + prompts + as_bytes(crash("KeyError: 7"))
    start += len(as_bytes(SERVING))
    scanner = LogScanner(one_start=True)
    scanner.feed(log[:start])
    scanner.skip(log[start : start + length].count(b"\n"))
    scanner.feed(log[start + length :])
    diagnosis = scanner.diagnose()
    assert diagnosis.cause == "engine_bug"
    assert log.splitlines()[diagnosis.evidence[0].line - 1].endswith(b"KeyError: 7")
