"""From bytes to lines: any format, any chunking, any size."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.diagnosis.logs import (
    ANSWERED,
    API,
    CASES,
    OOM,
    SERVING,
    as_bytes,
    cause,
    crash,
    logged,
    real_log,
    scan,
    traceback,
    worker_error,
)
from vguard.core.failure import Cause, Hint, HostEvidence
from vguard.diagnosis.scanner import LogScanner

ALL_LINES = sorted({line for case in CASES for line in case["log"]})
FATAL = ["EngineCore encountered a fatal error.", *traceback(OOM, "vllm/v1/engine/core.py:step")]
FORMATS = [
    "{level} [core.py:5] {text}",
    "2026-06-03 09:15:41,200 - vllm.v1.engine.core - {level} - {text}",
    "2026-06-03 09:15:41.200 | {level:<8} | vllm.v1.engine.core:step:5 - {text}",
    "[2026-06-03 09:15:41] [{level}] [core.py:5] {text}",
    "[2026-06-03 09:15:41] {level} core.py:5: {text}",
    "{level}:vllm.v1.engine.core:{text}",
    "{level} 06-03 09:15:41 core.py:5] {text}",
    "[2026-06-03 09:15:41.2][gpu][{level[0]}] {text} [9,9][core.py:5,step]",
    "any prefix> {level} 06-03 09:15:41 [core.py:5] {text}",
]


@pytest.mark.parametrize("form", FORMATS)
def test_a_log_format_of_the_users_own(form):
    diagnosis = scan([form.format(level="ERROR", text=text) for text in FATAL]).diagnose()
    assert (diagnosis.cause.value, diagnosis.evidence[0].text) == ("gpu_oom", OOM)
    assert cause([form.format(level="INFO", text=text) for text in FATAL]) == "none"


def test_a_traceback_behind_an_unknown_prefix():
    assert cause([f"web.1 >> {line}" for line in FATAL[1:]]) == "gpu_oom"


def test_vllms_own_json():
    def record(level):
        fields = {"levelname": level, "name": "vllm.v1.engine.core", "processName": "EngineCore", "process": 7}
        return json.dumps({**fields, "message": FATAL[0], "exc_info": "\n".join(FATAL[1:])})

    diagnosis = scan(ANSWERED, record("ERROR")).diagnose()
    assert (diagnosis.cause.value, diagnosis.evidence[0].line) == ("gpu_oom", 2)
    assert cause(record("INFO")) == "none"


def test_json_as_exporters_print_it():
    assert cause(json.dumps([{"textPayload": line} for line in crash(OOM)], indent=2)) == "gpu_oom"
    assert cause([json.dumps({"MESSAGE": list(f"\x1b[31m{line}".encode())}) for line in crash(OOM)]) == "gpu_oom"


def test_an_error_right_behind_a_progress_bar():
    bar = b"\rCapturing CUDA graphs:   3%|  | 1/35 [00:01]\rCapturing CUDA graphs:   6%|  | 2/35 [00:02]"
    diagnosis = scan(bar, worker_error(OOM)).diagnose()
    assert (diagnosis.cause.value, diagnosis.evidence[0].line) == ("gpu_oom", 5)


def test_lines_that_end_in_a_carriage_return_alone():
    assert cause(as_bytes(SERVING + crash(OOM)).replace(b"\n", b"\r")) == "gpu_oom"


@settings(max_examples=60)
@given(st.sampled_from([as_bytes(case["log"]) for case in CASES] + [real_log("engine-killed")]), st.integers(1, 900))
def test_chunking_changes_nothing(log, size):
    whole, pieces = scan(log), scan(*(log[at : at + size] for at in range(0, len(log), size)))
    assert pieces.diagnose() == whole.diagnose()
    assert pieces.milestones == whole.milestones


def test_a_line_counts_although_an_earlier_one_differed_only_in_its_digits():
    clean_exit, kill = "vllm-1 exited with code 0", "vllm-1 exited with code 137"
    assert cause(SERVING, clean_exit) == "none"
    assert cause(SERVING, clean_exit, SERVING, kill) == "silent_death"


def test_a_line_counts_although_its_neighbour_looks_like_traffic_twice():
    twice = 'INFO:     10.0.0.7:40000 - "GET /a HTTP/1.1 HTTP/1.1" 400 Bad Request'
    assert cause(SERVING, [twice, "vllm-1 exited with code 137"]) == "silent_death"


def test_each_stream_keeps_its_own_partial_line():
    scanner, log = LogScanner(), as_bytes(crash(OOM))
    for at in range(0, len(log), 7):
        scanner.feed(log[at : at + 7], 0)
        scanner.feed(b"noise", 1)
    assert scanner.diagnose().evidence[0].text == OOM


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(ALL_LINES).map(str.encode), st.integers(0, 400), st.binary(max_size=6), st.booleans()
        ),
        max_size=25,
    )
)
def test_any_shreds_of_logs_get_an_answer(shreds):
    scanner = scan(*(line[:cut] + junk + b"\n" if torn else line + b"\n" for line, cut, junk, torn in shreds))
    assert all(item.line >= 1 for item in scanner.diagnose().evidence)
    death = scanner.diagnose(HostEvidence("serving", exit_status=0))
    assert death.cause is not Cause.NONE or death.hints == {Hint.CLEAN_SHUTDOWN}


@pytest.mark.parametrize(
    "chunk",
    [
        lambda index: b"x" * 2**19,
        lambda index: as_bytes(worker_error(f"KeyError: {index} {'y' * 100_000}", process=f"Worker_{index} pid=1")),
        lambda index: as_bytes(logged(API, "ERROR", f'  File "{index}.py", line 1, in f', "z" * 100_000)),
    ],
    ids=["one endless line", "errors of ever new processes", "an endless traceback"],
)
def test_memory_is_bounded(chunk):
    scanner = scan(SERVING, crash(OOM))
    tracemalloc.start()
    try:
        for index in range(100):
            scanner.feed(chunk(index))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * 2**20
    assert scanner.diagnose().cause is Cause.GPU_OOM
