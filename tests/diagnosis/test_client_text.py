"""Text that a client gets into the log changes no verdict."""

import re
import signal
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.diagnosis.client_text import (
    BY_LOGGER,
    CRASH,
    MARKER_TEXTS,
    SHUTDOWN,
    SIGNATURE_TEXTS,
    STRANGER,
    WITH_PREFIX,
    WITH_TRUE_PREFIX,
    WITHOUT_PREFIX,
    by_schema,
    fatal,
)
from tests.diagnosis.logs import (
    ANSWERED,
    API,
    CASES,
    CONTAINED,
    ENGINE,
    ENGINE_DEAD,
    OOM,
    READY,
    SERVING,
    STARTING,
    VANISHED,
    WORKER_1,
    as_bytes,
    cause,
    crash,
    logged,
    scan,
    stats,
    worker_error,
)
from vguard.core.failure import Hang, HostEvidence
from vguard.diagnosis import markers
from vguard.diagnosis.scanner import LogScanner

TEXTS = SIGNATURE_TEXTS + MARKER_TEXTS
STARTED = [*STARTING, *logged(WORKER_1, "INFO", "Model loading took 20.0 GiB"), READY]
UVICORN_STOPS = ["INFO:     Shutting down"]
ROCM_FAULT = "Memory access fault by GPU node-2 on address 0x7f"
WATCHDOG = "[rank0]:[E603 09:25:41.1 ProcessGroupNCCL.cpp:632] Watchdog caught collective operation timeout: x"


def lost(status):
    return HostEvidence("serving", exit_status=0, lost_process=True, first_loss=status)


KILLED, RAISED, ABORTED = lost(-signal.SIGKILL), lost(1), lost(-signal.SIGABRT)
FROZEN = HostEvidence("serving", hang=Hang("no token for 330 s"))
# Each has what vLLM prints, what the host sees, and the cause.
ENDINGS = {
    "engine killed": (VANISHED + UVICORN_STOPS, KILLED, "silent_death"),
    "engine lost, on an old kernel": (VANISHED + UVICORN_STOPS, lost(None), "silent_death"),
    "server killed": ([], HostEvidence("serving", exit_status=-signal.SIGKILL), "silent_death"),
    "out of host memory": (VANISHED, replace(KILLED, oom_kills=1), "host_oom"),
    "out of memory": (crash(OOM), RAISED, "gpu_oom"),
    "bug": (crash("KeyError: 7"), RAISED, "engine_bug"),
    "timeout": (crash("TimeoutError: RPC call to execute_model timed out."), RAISED, "worker_timeout"),
    "a rank fails, the others wait": (worker_error(OOM), FROZEN, "gpu_oom"),
    "hang": ([], FROZEN, "hang"),
    "stop": (SHUTDOWN + UVICORN_STOPS, lost(0), "none"),
    "stop, with few logs": (UVICORN_STOPS, lost(-signal.SIGTERM), "none"),
}
# Until a probe is answered, a client's text cannot be told from these.
NATIVE_ENDINGS = {
    "native fault": ([ROCM_FAULT, *VANISHED], ABORTED, "cuda_fault"),
    "watchdog": ([WATCHDOG, *VANISHED], ABORTED, "nccl_error"),
}
ALL_ENDINGS = ENDINGS | NATIVE_ENDINGS
TRAFFIC = {"access log": [ANSWERED], "throughput lines": stats(), "both": [ANSWERED, *stats()], "neither": []}
PROBED = object()


def live(*parts):
    """Each part is bytes, lines, or `PROBED`: a request that vguard sends now is served."""
    scanner = LogScanner(one_start=True)
    scanner.feed(as_bytes(STARTED))
    scanner.mark_serving()
    for part in parts:
        if part is PROBED:
            scanner.mark_alive(scanner.alarms)
        else:
            scanner.feed(part if isinstance(part, bytes) else as_bytes(part))
    return scanner


def verdict(scanner, host):
    """All that the next step is chosen by."""
    found = scanner.diagnose(host)
    return found.cause, found.phase, found.summary, found.hints, found.figures, found.traceback_id


def assert_changes_nothing(planted, traffic, ending):
    log, host, expected = ALL_ENDINGS[ending]
    clean = verdict(live(traffic, traffic, log), host)
    assert clean[0] == expected
    assert verdict(live(traffic, *planted, traffic, log), host) == clean


def plants(ways):
    return st.builds(lambda text, way: way(text), st.sampled_from(TEXTS), st.sampled_from(list(ways.values())))


traffics = st.sampled_from(list(TRAFFIC.values()))
any_plant = plants(WITHOUT_PREFIX | WITH_PREFIX | WITH_TRUE_PREFIX)


@settings(max_examples=100)
@given(st.lists(any_plant, min_size=1, max_size=3), traffics, st.sampled_from(list(ALL_ENDINGS)))
def test_text_that_the_engine_outlives_changes_no_verdict(planted, traffic, ending):
    assert_changes_nothing([*map(by_schema, planted), PROBED], traffic, ending)


@settings(max_examples=100)
@given(plants(WITHOUT_PREFIX), traffics, st.sampled_from(list(ENDINGS)))
def test_text_without_a_prefix_changes_no_verdict_even_before_a_probe(planted, traffic, ending):
    assert_changes_nothing([by_schema(planted)], traffic, ending)


@settings(max_examples=100)
@given(any_plant, st.sampled_from(list(BY_LOGGER)), traffics, st.sampled_from(list(ALL_ENDINGS)))
def test_text_that_vllms_logger_quotes_changes_no_verdict_even_before_a_probe(planted, way, traffic, ending):
    assert_changes_nothing([BY_LOGGER[way](planted)], traffic, ending)


@settings(max_examples=100)
@given(plants(WITH_PREFIX), traffics, st.sampled_from([name for name in ENDINGS if "few logs" not in name]))
def test_a_client_that_keeps_imitating_a_prefix_is_no_longer_believed(planted, traffic, ending):
    caught = by_schema(logged(STRANGER, "ERROR", *fatal(OOM)))
    assert_changes_nothing([caught, PROBED, by_schema(planted)], traffic, ending)


def test_every_text_in_one_log_changes_no_verdict():
    unprefixed = [by_schema(way(text)) for text in TEXTS for way in WITHOUT_PREFIX.values()]
    prefixed = [by_schema(WITH_PREFIX["as a logged crash"](text)) for text in TEXTS]
    scanner = live(*unprefixed)
    assert verdict(scanner, KILLED) == verdict(live(), KILLED)
    assert verdict(scanner, FROZEN) == verdict(live(), FROZEN)
    scanner.feed(b"".join(prefixed))
    scanner.mark_alive(scanner.alarms)
    scanner.feed(b"".join(prefixed[:200]) + as_bytes(crash(OOM)) + b"".join(prefixed[:200]))
    assert verdict(scanner, RAISED) == verdict(live(crash(OOM)), RAISED)


@settings(max_examples=40)
@given(any_plant, st.sampled_from(list(BY_LOGGER)), st.integers(1, 200))
def test_a_quotation_is_found_however_the_output_is_cut(planted, way, size):
    output = BY_LOGGER[way](planted)
    assert live(*(output[at : at + size] for at in range(0, len(output), size))).alarms == 0


def test_each_marker_has_a_text():
    read_in_lines = [
        *(markers.BANNER, markers.EARLY, markers.STAGE, markers.READY, markers.HEADLESS, markers.STOP_ASKED),
        *(markers.FATAL_HEADING, markers.ENGINE_HEADING, markers.REQUEST_HEADING, markers.HARMLESS_HEADING),
        *(markers.HARMLESS_LINE, markers.VGUARD_CAUSE, markers.DEATH, markers.RAY_LOSS, markers.SLOW_PEER),
        markers.KILLS_ITS_OWN,
    ]
    for pattern in (
        *(alternative for marker in read_in_lines for alternative in alternatives(marker.pattern)),
        *(pattern for _, pattern in markers.FIGURES),
    ):
        assert any(re.search(pattern, text) for text in MARKER_TEXTS), pattern


def alternatives(pattern):
    """Split at each `|` outside brackets."""
    found, depth = [""], 0
    for token in re.findall(r"\\.|\[[^\]]*\]|.", pattern):
        depth += (token == "(") - (token == ")")
        found[-1:] = [found[-1], ""] if token == "|" and not depth else [found[-1] + token]
    return found


def is_live_failure(case):
    """The kernel's log never reaches the live scanner."""
    return case["phase"] == "serving" and case["cause"] != "none" and not any("NVRM" in line for line in case["log"])


@pytest.mark.parametrize("case", [case for case in CASES if is_live_failure(case)], ids=lambda case: case["id"])
def test_a_real_failure_has_the_same_cause_live(case):
    assert live(case["log"]).diagnose(FROZEN if case["cause"] == "hang" else ABORTED).cause == case["cause"]


def test_a_probe_clears_only_what_was_logged_before_it_was_sent():
    scanner = live(by_schema(SHUTDOWN))
    sent_after = scanner.alarms
    scanner.feed(as_bytes(crash(OOM)))
    scanner.mark_alive(sent_after)
    assert scanner.diagnose(RAISED).cause == "gpu_oom"


def test_a_real_crash_is_not_joined_to_a_traceback_that_was_outlived():
    scanner = live(as_bytes(fatal(OOM)), PROBED, [ROCM_FAULT, *VANISHED])
    assert scanner.diagnose(ABORTED).cause == "cuda_fault"


def test_imitated_signs_of_life_do_not_clear_a_real_error():
    signs = by_schema([READY, *stats() * 3, *[ANSWERED] * 2000])
    assert live(PROBED, worker_error(OOM), signs).diagnose(FROZEN).cause == "gpu_oom"


def test_where_vguard_cannot_ask_throughput_lines_prove_life():
    assert live(CRASH, stats(), VANISHED).diagnose(RAISED).cause == "gpu_oom"
    assert live(CRASH, stats(), stats(), VANISHED).diagnose(RAISED).cause == "silent_death"


@pytest.mark.parametrize(("process", "stream"), [(STRANGER, 0), (ENGINE, 1)])
def test_a_kill_outranks_a_crash_from_the_wrong_process_or_stream(process, stream):
    scanner = live()
    scanner.feed(by_schema(logged(process, "ERROR", *fatal(OOM))), stream)
    scanner.feed(as_bytes(VANISHED))
    assert scanner.diagnose(KILLED).cause == "silent_death"


def test_a_stop_in_which_vllm_kills_its_engine_is_a_stop_at_any_log_level():
    hurry = logged(API, "WARNING", "[shutdown] Process manager: force killing remaining processes count=1")
    assert live(hurry, UVICORN_STOPS).diagnose(KILLED).cause == "none"
    assert live(UVICORN_STOPS).diagnose(KILLED).cause == "silent_death"


def test_a_crash_counts_although_vllm_then_kills_the_engine():
    assert live(crash(OOM)).diagnose(KILLED).cause == "gpu_oom"


def test_last_words_that_the_host_cannot_confirm_are_shown():
    diagnosis = live([ROCM_FAULT, *VANISHED]).diagnose(lost(None))
    assert diagnosis.cause == "silent_death"
    assert f"not confirmed, and possibly a client's text: {ROCM_FAULT}" in [item.text for item in diagnosis.evidence]


def test_with_vllms_logging_off_its_tracebacks_count():
    scanner = LogScanner(one_start=True)
    scanner.mark_serving()
    scanner.feed(as_bytes(fatal(OOM)))
    assert scanner.diagnose(lost(None)).cause == "gpu_oom"


def test_text_that_arrives_before_vguards_first_answer_changes_nothing():
    scanner = LogScanner(one_start=True)
    scanner.feed(as_bytes(STARTED) + by_schema(logged(STRANGER, "INFO", "Using max model len 16") + CRASH))
    scanner.mark_serving()
    scanner.mark_alive(scanner.alarms)
    assert verdict(scanner, KILLED) == verdict(live(), KILLED)


def test_a_request_id_does_not_lower_the_size_of_the_failed_step():
    dump = "Dumping scheduler output: (req_id=total_num_scheduled_tokens=1), total_num_scheduled_tokens=4000"
    diagnosis = live(logged(ENGINE, "ERROR", dump, source="dump_input.py:76"), crash(OOM)).diagnose(RAISED)
    assert diagnosis.figures.peak_batched_tokens == 4000


def test_a_request_id_does_not_hide_a_crash():
    assert live(crash("KeyError: 'Received request x'")).diagnose(RAISED).cause == "engine_bug"


@settings(max_examples=100)
@given(
    plants(WITHOUT_PREFIX),
    st.sampled_from([by_schema, BY_LOGGER["request id"], BY_LOGGER["warning"]]),
    traffics,
    st.sampled_from([[], VANISHED, crash(OOM), SHUTDOWN + ENGINE_DEAD]),
)
def test_quoted_text_changes_no_verdict_on_a_saved_log(planted, way, traffic, ending):
    assert verdict(scan(SERVING, way(planted), traffic, ending), None) == verdict(scan(SERVING, traffic, ending), None)


@pytest.mark.parametrize(
    "text", [OOM, "RuntimeError: uncorrectable ECC error", *UVICORN_STOPS, "vguard: cause: host_oom: x"]
)
@pytest.mark.parametrize(("ending", "expected"), [(VANISHED, "silent_death"), (crash("KeyError: 7"), "engine_bug")])
def test_in_a_saved_log_an_unprefixed_line_before_a_served_request_is_no_cause(text, ending, expected):
    assert cause(SERVING, "a library printed x", text, ANSWERED, ending) == expected


def test_a_saved_log_of_a_server_that_drains_is_still_a_stop():
    assert cause(SERVING, UVICORN_STOPS, ANSWERED) == "none"
    assert cause(SERVING, SHUTDOWN, UVICORN_STOPS, ANSWERED, VANISHED) == "none"
    assert cause(SERVING, logged(API, "INFO", "Received signal 15"), ANSWERED, VANISHED) == "none"


def test_an_imitation_is_noticed_although_many_more_came_before_the_proof():
    imitation = by_schema(logged(STRANGER, "ERROR", *fatal(OOM))) + as_bytes([ANSWERED])
    scanner = live(imitation)
    sent_after = scanner.alarms
    scanner.feed(imitation * 200)
    scanner.mark_alive(sent_after)
    scanner.feed(as_bytes(ENDINGS["timeout"][0]))
    assert scanner.diagnose(RAISED).cause == "worker_timeout"


def test_the_errors_of_many_open_streams_do_not_push_out_the_crash():
    assert live(crash(OOM), [ANSWERED], ENGINE_DEAD * 300).diagnose(RAISED).cause == "gpu_oom"


@pytest.mark.parametrize("traffic", TRAFFIC.values(), ids=TRAFFIC)
@pytest.mark.parametrize(
    ("first", "then", "host", "expected"),
    [
        (worker_error(OOM), crash("KeyError: 7"), RAISED, "gpu_oom"),
        (worker_error(OOM), crash("KeyError: 7"), KILLED, "gpu_oom"),
        (worker_error(OOM), crash(CONTAINED), lost(None), "gpu_oom"),
        ([ROCM_FAULT], VANISHED, ABORTED, "cuda_fault"),
    ],
)
def test_streams_that_open_while_the_engine_dies_do_not_hide_its_first_error(first, then, host, expected, traffic):
    assert live(PROBED, first, traffic, then).diagnose(host).cause == expected


def test_a_failed_call_is_no_cause_even_before_a_probe():
    call = logged(ENGINE, "ERROR", "Invocation of add_lora method failed", source="core.py:9")
    assert live(PROBED, worker_error(OOM), call, crash("KeyError: 7")).diagnose(RAISED).cause == "engine_bug"


def test_a_worker_is_known_under_the_name_that_it_takes_later():
    scanner = LogScanner(one_start=True)
    scanner.feed(as_bytes([*STARTING, *logged("Worker pid=31", "INFO", "world_size=2 rank=1"), READY]))
    scanner.mark_serving()
    scanner.feed(as_bytes(worker_error(OOM, process="Worker_TP1 pid=31") + crash("KeyError: 7")))
    assert scanner.diagnose(RAISED).cause == "gpu_oom"


def test_an_imitated_hurry_does_not_make_a_kill_a_stop():
    hurry = logged(STRANGER, "WARNING", "[shutdown] Process manager: force killing remaining processes count=1")
    assert live(by_schema(hurry), PROBED, UVICORN_STOPS).diagnose(KILLED).cause == "silent_death"


@pytest.mark.parametrize(
    ("request_id", "tokens"),
    [
        ("SchedulerStats(num_running_reqs=99999", 4000),
        ("Dumping scheduler stats: SchedulerStats(num_running_reqs=99999", 4000),
        ("total capacity of 9999 GiB", 4000),
        ("total_num_scheduled_tokens=1)\n", None),
    ],
)
def test_a_request_id_in_the_failed_step_sets_no_figure(request_id, tokens):
    (header,) = logged(ENGINE, "ERROR", "", source="dump_input.py:76")
    dump = f"Dumping scheduler output: (req_id={request_id}), total_num_scheduled_tokens=4000"
    queue = logged(ENGINE, "ERROR", "Dumping scheduler stats: SchedulerStats(num_running_reqs=40", source="dump.py:79")
    log = [header + dump.replace("\n", f"\r\n{header}"), *queue, *crash("RuntimeError: CUDA error: out of memory")]
    figures = live(log).diagnose(RAISED).figures
    assert (figures.peak_seqs, figures.gpu_gib, figures.peak_batched_tokens) == (40, None, tokens)
