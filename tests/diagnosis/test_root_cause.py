"""Which of a log's errors is the cause, and which are none."""

import pytest

from tests.diagnosis.logs import (
    ANSWERED,
    API,
    BANNER,
    CONTAINED,
    ENGINE,
    ENGINE_DEAD,
    OOM,
    READY,
    SERVING,
    STARTING,
    VANISHED,
    WORKER_0,
    WORKER_1,
    cause,
    crash,
    failed_start,
    logged,
    scan,
    shows_life,
    stats,
    traceback,
    worker_error,
)
from vguard.core.failure import Hint, HostEvidence

RPC_TIMEOUT = crash("TimeoutError: RPC call to execute_model timed out.")
WATCHDOG = "[rank0]:[E603 09:25:41.1 ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective operation timeout: x"
WORKER_DIED = logged(ENGINE, "ERROR", "Worker proc VllmWorker-1 died unexpectedly, shutting down executor.")
SLOW_PEER = logged(ENGINE, "INFO", "No available shared memory broadcast block found in 60 seconds.")
QUOTES = [
    OOM,
    "RuntimeError: CUDA error: an illegal memory access was encountered",
    "EngineCore encountered a fatal error.",
    "Fatal Python error: Bus error",
    "vllm: error: unrecognized arguments: --x",
    "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.",
]


@pytest.mark.parametrize("symptom", [RPC_TIMEOUT, [WATCHDOG, *WORKER_DIED, *ENGINE_DEAD]])
def test_one_ranks_oom_wins_over_the_others_timeout_though_streams_were_opened_meanwhile(symptom):
    dying = [*stats(), *[ANSWERED] * 30, *stats(tokens=0.0)]
    assert cause(SERVING, worker_error(OOM), dying, symptom) == "gpu_oom"


@pytest.mark.parametrize("life", [stats() * 2, [ANSWERED] * 1000])
@pytest.mark.parametrize(
    ("end", "expected"), [([], "none"), (VANISHED, "silent_death"), (RPC_TIMEOUT, "worker_timeout")]
)
def test_a_survived_error_does_not_count(life, end, expected):
    assert cause(SERVING, worker_error(OOM), life, end) == expected


def test_two_engines_last_throughput_lines_do_not_undo_a_crash():
    scanner = scan(SERVING, crash(OOM), stats(engine=0), stats(engine=1))
    assert (scanner.diagnose().cause.value, scanner.recovered) == ("gpu_oom", False)


def test_interleaved_ranks_keep_their_own_tracebacks():
    first = worker_error("RuntimeError: [gloo/transport/tcp/pair.cc:5] Connection closed by peer", process=WORKER_0)
    second = worker_error(OOM, process=WORKER_1)
    mixed = [line for pair in zip(first, second, strict=True) for line in pair]
    diagnosis = scan(SERVING, mixed, ENGINE_DEAD).diagnose()
    assert (diagnosis.cause.value, diagnosis.evidence[0].text) == ("gpu_oom", OOM)


def test_order_decides_between_a_vanished_worker_and_a_timeout():
    assert cause(SERVING, WORKER_DIED, WATCHDOG, ENGINE_DEAD) == "silent_death"
    assert cause(SERVING, WATCHDOG, WORKER_DIED, ENGINE_DEAD) == "nccl_error"


def test_a_hardware_fault_explains_the_errors_before_it():
    xid = "Jun 03 09:15:42 gpu-7 kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus."
    assert cause(SERVING, crash("RuntimeError: CUDA error: unspecified launch failure"), xid) == "gpu_hardware"


def test_the_kernel_killing_another_program_is_no_failure():
    killed = "Jun 03 09:15:42 gpu-7 kernel: Out of memory: Killed process 77 (java) total-vm:1kB"
    assert cause(SERVING, killed, stats(), stats()) == "none"


def test_an_unknown_exception_is_quoted_and_not_its_echo():
    relayed = crash("RuntimeError: Worker failed with error '7', please check the stack trace above")
    diagnosis = scan(SERVING, worker_error("KeyError: 7", "vllm/v1/worker/x.py:update"), relayed).diagnose()
    assert (diagnosis.cause.value, diagnosis.summary) == ("engine_bug", "KeyError: 7")


def test_a_source_line_that_holds_a_message_is_not_that_error():
    lines = traceback("KeyError: 7", "vllm/v1/engine/core.py:run_busy_loop")
    lines[2] = '    raise ValueError("CUDA out of memory")'
    assert cause(SERVING, lines) == "engine_bug"


def test_a_launch_that_has_served_is_not_called_unworkable():
    lora = crash("KeyError: 'lora_A'", "vllm/lora/models.py:load_weights")
    assert cause(SERVING, lora) == "engine_bug"


@pytest.mark.parametrize("quote", QUOTES)
@pytest.mark.parametrize(("end", "expected"), [([], "none"), (VANISHED, "silent_death")])
def test_a_quoted_error_is_no_error(quote, end, expected):
    rejected = traceback(f"ValueError: Unknown role\n{quote}", "vllm/entrypoints/openai/serving_chat.py:create")
    for lines in (
        logged(API, "INFO", f"Received request x: prompt: {quote!r}"),
        logged(API, "INFO", quote),
        logged(ENGINE, "WARNING", *traceback(quote, "vllm/v1/engine/core.py:run_busy_loop")),
        logged(ENGINE, "ERROR", f"Dumping input data for V1 LLM engine with config: model={quote}"),
        logged(API, "ERROR", "Error in preprocessing prompt inputs", *rejected, source="serving_chat.py:200"),
        [f"middleware saw body={quote!r}"],
        [f"vguard:   evidence: {quote}"],
    ):
        assert cause(SERVING, lines, end) == expected, lines


def test_a_harmless_error_does_not_hide_the_next():
    harmless = "Failed to import from vllm._C: ModuleNotFoundError(\"No module named 'vllm._C'\")"
    assert cause(harmless, "usage: vllm [-h]", "vllm: error: unrecognized arguments: --x") == "invalid_args"


def test_a_traceback_that_the_start_outlived_is_not_the_cause():
    optional = traceback("ImportError: libfoo.so: cannot open shared object file", "vllm/x.py:<module>")
    loading = logged(ENGINE, "INFO", "Starting to load model m...")
    assert cause(STARTING, optional) == "environment"
    assert cause(STARTING, optional, loading) == "none"
    assert cause(STARTING, optional, loading, "Killed") == "silent_death"


def test_a_rank_that_goes_on_loading_does_not_clear_anothers_error():
    loaded = logged(WORKER_0, "INFO", "Model loading took 20.0 GiB and 3.0 seconds")
    assert cause(STARTING, worker_error(OOM), loaded, WORKER_DIED) == "gpu_oom"


def test_an_import_error_that_ray_relays_late_is_not_the_cause():
    late = f"({ENGINE}) \x1b[36m(pid=77)\x1b[0m ModuleNotFoundError: No module named 'x' [repeated 2x across cluster]"
    lost = logged(ENGINE, "ERROR", "RayWorkerProc rank=[1] died unexpectedly, shutting down executor.")
    assert cause(SERVING, late, lost, ENGINE_DEAD) == "ray_cluster"


def test_a_lost_node_wins_over_the_timeout_it_caused():
    timeout = crash("ray.exceptions.RayChannelTimeoutError: System error: Timed out waiting for object")
    node = "2026-06-03 09:15:41,200\tWARNING worker.py:2100 -- The node with node id: 1f has been marked dead because"
    assert cause(SERVING, timeout) == "ray_timeout"
    assert cause(SERVING, timeout, node) == "ray_cluster"


def test_ctrl_c_during_the_start_is_no_failure():
    child = ["Process EngineCore:", *traceback("KeyboardInterrupt", "vllm/v1/engine/core.py:run_engine_core")]
    top = traceback("RuntimeError: Engine core initialization failed.", "bin/vllm:<module>")
    assert scan(STARTING, child, top).diagnose().hints == {Hint.CLEAN_SHUTDOWN}


def test_a_standstill_is_a_hang_only_if_it_lasts_with_work_to_do():
    assert cause(SERVING, stats(tokens=0.0) * 6) == "hang"
    assert cause(SERVING, SLOW_PEER * 4, "INFO:     Shutting down") == "hang"
    assert cause(SERVING, stats(tokens=0.0) * 6, stats()) == "none"
    assert cause(SERVING, stats(tokens=0.0, running=0) * 60) == "none"
    assert cause(SERVING, *(stats(tokens=0.0, cache=float(used)) for used in range(20))) == "none"
    assert cause(STARTING, SLOW_PEER * 6) == "none"


def request_at(clock, verb="Added request"):
    return f"({API}) INFO 06-03 {clock} [async_llm.py:270] {verb} chatcmpl-1."


def test_requests_that_get_no_throughput_line_after_a_standstill_are_a_hang():
    still = SERVING + stats(tokens=0.0)
    waiting = [request_at("23:57:00"), ANSWERED, request_at("00:03:00", "Aborted request(s)")]
    diagnosis = scan(still, waiting).diagnose()
    assert (diagnosis.cause.value, [item.line for item in diagnosis.evidence]) == ("hang", [len(still), len(still) + 3])
    assert cause(still, *waiting) == cause(still + waiting) == "hang"
    assert cause(still + waiting + stats()) == "none"
    assert cause(SERVING, stats(tokens=0.0, running=0), waiting) == "none"
    assert cause(still, request_at("10:00:00"), request_at("10:04:00"), request_at("09:59:59")) == "none"
    assert cause(still, waiting[0], stats(), stats(tokens=0.0), waiting[2]) == "none"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Out of memory: Killed process 99 ({}) total-vm:1kB", "host_oom"),
        ("oom-kill:constraint=CONSTRAINT_NONE,global_oom,task={},pid=99,uid=0", "host_oom"),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=99, name={}, Ch 00000008, MMU Fault", "cuda_fault"),
    ],
)
def test_the_kernels_word_on_another_program_counts_only_if_vllm_died(line, expected):
    assert cause(SERVING, line.format("postgres")) == "none"
    assert cause(SERVING, line.format("postgres"), VANISHED) == expected
    assert cause(SERVING, line.format("python3")) == expected


def test_a_hardware_fault_counts_whichever_program_met_it():
    assert cause(SERVING, "NVRM: Xid (PCI:0000:3b:00): 149, pid=9, name=dcgm, NETIR Fatal XC0") == "gpu_hardware"
    assert cause(SERVING, "NVRM: Xid (PCI:0000:3b:00): 149, pid=9, name=dcgm, NETIR Nonfatal XC0") == "none"


@pytest.mark.parametrize("lead", ["Generated response c-1: output: ", "Request c-1 details: prompt: "])
def test_a_logged_text_that_quotes_traffic_is_not_traffic(lead):
    quoting = logged(API, "INFO", lead + repr(stats(running=900)[0] + ANSWERED), source="logger.py:70")
    scanner = scan(SERVING, worker_error(OOM), quoting * 3, RPC_TIMEOUT)
    assert (scanner.diagnose().cause.value, scanner.figures.peak_seqs) == ("gpu_oom", 3)
    assert not shows_life(quoting)


def test_a_crash_loop_is_counted():
    scanner = scan((STARTING + failed_start(OOM)) * 3, SERVING, VANISHED)
    assert (scanner.diagnose().cause.value, scanner.earlier_failures()) == ("silent_death", {"gpu_oom": 3})
    assert not scanner.recovered


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (["vllm: error: unrecognized arguments: --x"], "invalid_args"),
        (traceback("ImportError: x.so: undefined symbol: y", "bin/vllm:<module>"), "environment"),
    ],
)
def test_a_start_that_fails_before_its_banner_is_a_start(last, expected):
    assert cause(SERVING, "INFO:     Shutting down", last) == expected
    scanner = scan(SERVING, crash(OOM), last, last)
    assert (scanner.diagnose().cause.value, scanner.earlier_failures()) == (expected, {"gpu_oom": 1, expected: 1})


def test_figures_do_not_leak_into_the_next_start():
    first = logged(API, "INFO", "Chunked prefill is enabled with max_num_batched_tokens=8192.")
    assert scan(SERVING, first, crash(OOM), BANNER, READY, VANISHED).diagnose().figures.batched_tokens is None


def test_what_vguard_saw_at_the_time_is_believed():
    said = "Jun 03 09:15:42 gpu-7 vguard[1]: vguard: cause: host_oom while serving: The kernel killed a process"
    diagnosis = scan(SERVING, VANISHED, said, SERVING).diagnose()
    assert (diagnosis.cause.value, diagnosis.summary) == ("host_oom", "The kernel killed a process")


def test_the_same_crash_has_the_same_id_whatever_its_numbers():
    def identify(exception, frame):
        return scan(SERVING, crash(exception, frame)).diagnose().traceback_id

    assert identify("KeyError: 'a1'", "x.py:f") == identify("KeyError: 'b2'", "x.py:f")
    assert identify("KeyError: 'a1'", "x.py:f") != identify("KeyError: 'a1'", "x.py:g")
    assert identify("KeyError: 'a1'", "x.py:f") != identify("IndexError: 'a1'", "x.py:f")
    assert scan(SERVING, VANISHED).diagnose().traceback_id is None


@pytest.mark.parametrize(
    "asked",
    [
        "Jul 19 18:04:02 gpu-7 systemd[1]: Stopping vllm.service - Chat model...",
        "slurmstepd: error: *** JOB 12 ON gpu-7 CANCELLED AT 2026-06-03T09:15:41 DUE TO TIME LIMIT ***",
        "^C" + logged(WORKER_0, "INFO", "Parent process exited, terminating worker")[0],
    ],
)
def test_processes_that_go_after_a_stop_are_no_failure(asked):
    assert scan(SERVING, asked, WORKER_DIED, VANISHED).diagnose().hints == {Hint.CLEAN_SHUTDOWN}


def test_errors_that_the_engine_hands_back_to_the_caller_are_no_failure():
    def handed_back(heading, exception):
        return logged(ENGINE, "ERROR", heading, *traceback(exception, "vllm/v1/engine/core.py:process_input_sockets"))

    assert cause(SERVING, handed_back("Unexpected error pre-processing request x", "AssertionError")) == "none"
    lora = handed_back("Invocation of add_lora method failed", "RuntimeError: Worker failed with error 'x'")
    assert cause(SERVING, worker_error("ValueError: No adapter found for /x"), lora) == "none"
    assert cause(SERVING, handed_back("Invocation of wake_up method failed", OOM)) == "gpu_oom"


def test_a_dead_input_thread_is_a_failure_though_streams_still_open():
    thread = traceback("TypeError: x", "threading.py:run", "vllm/v1/engine/core.py:process_input_sockets")
    assert cause(SERVING, "Exception in thread Thread-4 (process_input_sockets):", thread, ANSWERED) == "engine_bug"


def test_starts_are_told_apart_without_their_banners():
    scanner = scan(READY, crash(OOM), READY, "INFO:     Shutting down", READY, VANISHED)
    assert (scanner.diagnose().cause.value, scanner.earlier_failures()) == ("silent_death", {"gpu_oom": 1})


@pytest.mark.parametrize("stray", ["^C", "KeyboardInterrupt"])
def test_an_interrupt_that_the_server_outlives_hides_no_later_crash(stray):
    assert cause(SERVING, stray, stats(), stats(), crash(OOM)) == "gpu_oom"
    assert cause(SERVING, stray, stats(), VANISHED) == "none"


def test_a_server_that_drains_after_an_interrupt_was_still_asked_to_stop():
    assert cause(SERVING, "^C", "INFO:     Shutting down", stats(), stats(), stats(), VANISHED) == "none"


def test_a_failed_access_to_another_gpu_does_not_hide_why_that_rank_failed():
    survivor = worker_error(CONTAINED, process=WORKER_0)
    assert cause(SERVING, worker_error(OOM), survivor, ENGINE_DEAD) == "gpu_oom"
    assert cause(SERVING, survivor, worker_error(OOM), ENGINE_DEAD) == "gpu_oom"
    assert cause(SERVING, WORKER_DIED, survivor, ENGINE_DEAD) == "silent_death"


@pytest.mark.parametrize(("code", "expected"), [(94, "cuda_fault"), (95, "gpu_hardware"), (109, "gpu_hardware")])
def test_an_xid_in_the_kernels_log_is_hardware_if_it_needs_a_reset(code, expected):
    assert cause(SERVING, f"NVRM: Xid (PCI:0000:3b:00): {code}, pid=9, name=python3", VANISHED) == expected


def test_engines_that_vllm_stops_because_one_died_were_not_asked_to_stop():
    signalled = "[shutdown] EngineCore: trigger received signal=SIGTERM"
    siblings = [line for rank in (1, 2) for line in logged(f"EngineCore_DP{rank} pid=2{rank}", "INFO", signalled)]
    asked = logged(API, "INFO", "[shutdown] API server: shutdown triggered")
    died = "Engine core process EngineCore_DP0 died unexpectedly."
    named = logged(API, "ERROR", f"Exception occurred while running API servers: {died}", source="utils.py:712")
    for death in (named, VANISHED):
        assert cause(SERVING, siblings, death, asked) == "silent_death"
        assert cause(SERVING, siblings, asked, death) == cause(SERVING, asked, siblings, death) == "none"
    assert scan(SERVING, siblings).diagnose().hints == {Hint.CLEAN_SHUTDOWN}


@pytest.mark.parametrize(
    "raised", ["RuntimeError: Caught handled exception, but response already started.", "TypeError: in a middleware"]
)
def test_what_is_raised_while_a_death_is_handled_is_no_cause(raised):
    stream = [
        "ERROR:    Exception in ASGI application",
        *traceback("vllm.v1.engine.exceptions.EngineDeadError: See above.", "starlette/responses.py:stream_response"),
        *("", "The above exception was the direct cause of the following exception:", ""),
        *traceback(raised, "starlette/_exception_handler.py:wrapped_app"),
    ]
    assert cause(SERVING, VANISHED, stream) == cause(SERVING, stream, VANISHED) == "silent_death"
    assert cause(SERVING, stream, crash("RuntimeError: NCCL error: unhandled system error")) == "nccl_error"


@pytest.mark.parametrize(
    ("one_node", "first_loss", "named"),
    [(True, -9, "silent_death"), (True, None, "silent_death"), (True, -6, "nccl_error"), (False, -9, "nccl_error")],
)
def test_a_lost_connection_to_a_killed_worker_of_this_node_is_only_its_aftermath(one_node, first_loss, named):
    lost = "RuntimeError: [gloo/transport/tcp/pair.cc:537] Read error [127.0.0.1]:6546: Connection reset by peer."
    host = HostEvidence("serving", -9, lost_process=True, first_loss=first_loss, one_node=one_node)
    diagnosis = scan(SERVING, crash(lost)).diagnose(host)
    assert (diagnosis.cause, Hint.PEER_LOST in diagnosis.hints) == (named, named == "nccl_error")
