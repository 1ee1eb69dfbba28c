"""What the supervisor asks of the scanner, and what it adds to the log."""

import signal

import pytest

from tests.diagnosis.logs import (
    ANSWERED,
    API,
    CONTAINED,
    ENGINE,
    OOM,
    READY,
    SERVING,
    STARTING,
    VANISHED,
    as_bytes,
    crash,
    failed_start,
    logged,
    real_log,
    scan,
    shows_life,
    worker_error,
)
from vguard.core.failure import Hang, Hint, HostEvidence
from vguard.core.gpu import Gpu, Xid
from vguard.diagnosis.scanner import LogScanner

MIB = 2**20
STUCK = Hang("no token for 330 s", ("EngineCore is stopped",))
TIMEOUT = crash("TimeoutError: RPC call to execute_model timed out.")


def live(*parts, **host):
    scanner = scan(*parts[:1])
    if parts[0] is SERVING:
        scanner.mark_serving()
    for part in parts[1:]:
        scanner.feed(as_bytes([part] if isinstance(part, str) else part))
    return scanner.diagnose(HostEvidence(**{"phase": "serving", **host}))


@pytest.mark.parametrize(
    ("log", "host", "expected"),
    [
        ([], {"exit_status": 0}, "silent_death"),
        (VANISHED, {"child_signals": (signal.SIGKILL,)}, "silent_death"),
        (VANISHED, {"oom_kills": 1}, "host_oom"),
        (TIMEOUT, {"oom_kills": 1}, "host_oom"),
        (crash(OOM), {"oom_kills": 1}, "gpu_oom"),
        (VANISHED, {"shm_free": 0, "shm_total": 64 * MIB}, "shm_exhausted"),
        (VANISHED, {"shm_free": 60 * MIB, "shm_total": 64 * MIB}, "silent_death"),
        ([], {"exit_status": -signal.SIGBUS, "shm_free": 60 * MIB, "shm_total": 64 * MIB}, "shm_exhausted"),
        ([], {"exit_status": -signal.SIGBUS, "shm_free": 9000 * MIB, "shm_total": 9000 * MIB}, "silent_death"),
        (TIMEOUT, {"xids": (Xid(0, 48),)}, "gpu_hardware"),
        (crash("KeyError: 1"), {"gpus": (Gpu(0, "GPU-0", "H100", fault="lost"),)}, "gpu_hardware"),
        (VANISHED, {"xids": (Xid(0, 31),)}, "cuda_fault"),
        (VANISHED, {"xids": (Xid(0, 63),)}, "silent_death"),
        *((VANISHED, {"xids": (Xid(0, code),)}, "gpu_hardware") for code in (46, 109, 110, 136, 143, 155, 156, 158)),
        (VANISHED, {"xids": (Xid(0, 94),)}, "cuda_fault"),
        (VANISHED, {"xids": (Xid(0, 145),)}, "silent_death"),
        (crash(OOM), {"xids": (Xid(0, 145),)}, "gpu_oom"),
        (crash("RuntimeError: CUDA error: unspecified launch failure"), {"xids": (Xid(0, 145),)}, "gpu_hardware"),
        (crash(CONTAINED), {}, "cuda_fault"),
        (crash(CONTAINED), {"oom_kills": 1}, "host_oom"),
        (crash(CONTAINED), {"xids": (Xid(0, 74),)}, "gpu_hardware"),
        ([], {"hang": STUCK}, "hang"),
        (["INFO:     Shutting down"], {"hang": STUCK}, "hang"),
        ([*worker_error(OOM), ANSWERED], {"hang": STUCK}, "gpu_oom"),
    ],
)
def test_the_host_fills_in_what_the_log_lacks(log, host, expected):
    assert live(SERVING, log, **host).cause.value == expected


def test_a_broken_gpu_does_not_explain_a_wrong_argument():
    wrong = "vllm: error: unrecognized arguments: --x"
    assert live(wrong, phase="startup", xids=(Xid(0, 79),)).cause.value == "invalid_args"


def test_what_was_seen_on_the_host_is_evidence():
    hang = live(SERVING, hang=STUCK)
    assert (hang.summary, [item.text for item in hang.evidence]) == (
        STUCK.reason,
        [],
    )  # the details have their own field
    killed = live(SERVING, VANISHED, child_signals=(signal.SIGKILL,))
    assert killed.summary == "A process was ended by SIGKILL and left no cause"


@pytest.mark.parametrize(
    ("log", "status"), [(real_log("stopped"), 0), (STARTING, -signal.SIGTERM)], ids=["late", "early"]
)
def test_a_stop_that_somebody_else_asked_for(log, status):
    diagnosis = live(log, exit_status=status)
    assert (diagnosis.cause.value, diagnosis.hints) == ("none", {Hint.CLEAN_SHUTDOWN})


def test_a_kill_at_any_point_of_a_real_start_is_a_silent_death():
    lines = real_log("engine-killed").split(b"\n")
    causes = {live(b"\n".join(lines[:end]), exit_status=-9).cause.value for end in range(len(lines))}
    assert causes == {"silent_death"}


def test_serving_clears_whatever_the_start_printed():
    scanner = scan(STARTING, failed_start(OOM))
    scanner.mark_serving()
    assert scanner.diagnose(HostEvidence("serving", exit_status=0)).cause.value == "silent_death"


def test_stages_of_a_start():
    scanner, stages = LogScanner(), []
    for line in [
        *STARTING[-1:],
        "model-00001-of-00004.safetensors:  12%|#   | 600M/4.9G [00:10<01:10, 60MB/s]",
        "Loading safetensors checkpoint shards:  25% Completed | 1/4 [00:01<00:03,  1.1s/it]",
        *logged(ENGINE, "INFO", "Dynamo bytecode transform time: 5.86 s"),
        "Capturing CUDA graphs (decode, FULL):  40%|####   | 14/35 [00:02<00:03,  6.1it/s]",
        READY,
    ]:
        assert not scanner.is_up
        scanner.feed(as_bytes([line]))
        stages.append(scanner.stage)
    assert stages == ["starting the engine", "downloading", "loading weights", "compiling", "capturing graphs", None]
    assert scanner.is_up


def test_a_progress_bar_is_a_milestone_only_when_it_moves():
    scanner = LogScanner()
    scanner.feed(b"shards:  25%|#  | 1/4 [00:01]\rshards:  50%|## | 2/4 [00:02]\rshards:  50%|## | 2/4 [00:09]\r")
    assert scanner.milestones == 2
    scanner.feed(as_bytes(logged(ENGINE, "INFO", "No available shared memory broadcast block found in 60 seconds.")))
    assert scanner.milestones == 2


def test_a_headless_engine_says_when_it_is_up():
    launched = logged(API, "INFO", "Launching 1 data parallel engine(s) in headless mode, with head node address x.")
    ready = logged(ENGINE, "INFO", "init engine (profile, create kv cache, warmup model) took 3.00 s")
    assert scan(launched, ready).is_up
    assert not scan(ready).is_up


def test_only_successful_inference_is_a_sign_of_life():
    def access(request, status):
        return f'INFO:     10.0.0.7:1 - "{request} HTTP/1.1" {status}'

    counted = [
        ANSWERED,
        access("POST /v1/embeddings", "200 OK"),
        access("POST /root/v1/audio/transcriptions?x=1", "200 OK").replace("1.1", "1.0"),
        'INFO:     10.0.0.7:1 - "\x1b[1mPOST /v1/completions HTTP/1.1\x1b[0m" \x1b[32m200 OK\x1b[0m',
    ]
    ignored = [
        access("GET /health", "200 OK"),
        access("POST /tokenize", "200 OK"),
        access("POST /v1/completions", "400 Bad Request"),
        access("POST /v1/chat/completions", "500 Internal Server Error"),
        *logged(API, "INFO", f"Received request x: prompt: {ANSWERED!r}"),
    ]
    assert [line for line in counted + ignored if shows_life(line)] == counted


def test_alarms_sound_for_a_death_and_not_for_a_real_healthy_life():
    assert scan(real_log("stopped")).alarms == 0
    assert scan(SERVING, VANISHED[0]).alarms > 0


@pytest.mark.parametrize(
    ("stdout", "expected"),
    [(crash(OOM), "gpu_oom"), (logged(API, "INFO", "Shutting down FastAPI HTTP server.") + VANISHED, "none")],
)
def test_stderr_overtaking_stdout_changes_no_answer(stdout, expected):
    scanner = scan(SERVING)
    scanner.feed(b"INFO:     Shutting down\n", 1)
    scanner.feed(as_bytes(stdout), 0)
    assert scanner.diagnose(HostEvidence("serving", exit_status=0)).cause.value == expected


def test_a_headless_ranks_last_line_is_not_a_request_to_stop():
    assert live(STARTING, logged(API, "INFO", "Shutting down."), exit_status=0).cause.value == "silent_death"


def test_a_download_is_not_traffic():
    assert not scan(STARTING, 'DEBUG:urllib3:https://hub.example:443 "HEAD /m/config.json HTTP/1.1" 200 0').is_up


@pytest.mark.parametrize(
    ("name", "cause"), [("model-missing", "model_unavailable"), ("kv-cache-too-small", "kv_cache_too_small")]
)
def test_the_cause_of_a_failed_start_does_not_depend_on_which_stream_is_read_first(name, cause):
    lines = real_log(name).splitlines(keepends=True)
    streams = [[line for line in lines if line.startswith(b"(") == prefixed] for prefixed in (True, False)]
    assert all(streams)
    for early, late in ((0, 1), (1, 0)):
        for cut in range(len(streams[early]) + 1):
            scanner = LogScanner(one_start=True)
            scanner.feed(b"".join(streams[early][:cut]), early)
            scanner.feed(b"".join(streams[late]), late)
            scanner.feed(b"".join(streams[early][cut:]), early)
            assert scanner.diagnose(HostEvidence("startup", exit_status=1)).cause == cause, (early, cut)
