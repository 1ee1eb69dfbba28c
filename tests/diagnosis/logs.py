"""Logs for the tests: saved ones, and pieces to build others from."""

import json
import random

from tests.support import ROOT
from vguard.diagnosis.scanner import LogScanner

FIXTURES = ROOT / "tests/fixtures"
# Model-labelled logs, composed after public reports.
CASES = [
    json.loads(line) for path in sorted(FIXTURES.glob("diagnosis-*.jsonl")) for line in path.read_text().splitlines()
]

API, ENGINE = "APIServer pid=10", "EngineCore pid=20"
WORKER_0, WORKER_1 = "Worker_TP0 pid=30", "Worker_TP1 pid=31"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.11 GiB"
CONTAINED = "torch.AcceleratorError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
ANSWERED = 'INFO:     10.0.0.7:40000 - "POST /v1/chat/completions HTTP/1.1" 200 OK'
READY = "INFO:     Application startup complete."


def real_log(name):
    """The output of vLLM 0.35.0 on a CPU."""
    return (FIXTURES / "logs" / f"{name}.log").read_bytes()


def logged(process, level, *texts, source="core.py:50"):
    return [f"({process}) {level} 06-03 09:15:41 [{source}] {text}" for text in texts]


def traceback(exception, *frames):
    """Each frame is `path:function`."""
    lines = ["Traceback (most recent call last):"]
    for frame in frames:
        path, _, function = frame.partition(":")
        lines += [f'  File "/opt/venv/{path}", line 12, in {function}', "    return step()"]
    return [*lines, *exception.split("\n")]


def stats(tokens=50.0, running=3, cache=12.5, engine=0):
    return logged(
        API,
        "INFO",
        f"Engine {engine:03}: Avg prompt throughput: 0.0 tokens/s, Avg generation throughput: {tokens} tokens/s, "
        f"Running: {running} reqs, Waiting: 0 reqs, GPU KV cache usage: {cache}%, Prefix cache hit rate: 3.0%",
        source="loggers.py:123",
    )


def worker_error(exception, *frames, process=WORKER_1):
    lines = traceback(exception, "vllm/v1/executor/multiproc_executor.py:worker_busy_loop", *frames)
    return logged(process, "ERROR", "WorkerProc hit an exception.", *lines, source="multiproc_executor.py:600")


def crash(exception, *frames):
    lines = traceback(exception, "vllm/v1/engine/core.py:run_busy_loop", *frames)
    return logged(ENGINE, "ERROR", "EngineCore encountered a fatal error.", *lines) + ENGINE_DEAD


def failed_start(exception, *frames):
    lines = traceback(exception, "vllm/v1/engine/core.py:__init__", *frames)
    last = traceback("RuntimeError: Engine core initialization failed. See root cause above.", "bin/vllm:<module>")
    return logged(ENGINE, "ERROR", "EngineCore failed to start.", *lines) + last


BANNER = logged(API, "INFO", "vLLM API server version 0.11.0", "non-default args: {'trust_remote_code': True}")
STARTING = BANNER + logged(ENGINE, "INFO", "Initializing a V1 LLM engine (v0.11.0) with config: max_seq_len=4096")
SERVING = [*STARTING, READY, ANSWERED, *stats()]
ENGINE_DEAD = logged(
    API,
    "ERROR",
    "AsyncLLM output_handler failed.",
    *traceback(
        "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
        "vllm/v1/engine/async_llm.py:output_handler",
    ),
    source="async_llm.py:400",
)
VANISHED = logged(API, "ERROR", "Engine core proc EngineCore died unexpectedly, shutting down client.") + ENGINE_DEAD


def traffic(count, seed=0):
    """A healthy server under load, with request logging on."""
    chance = random.Random(seed)
    lines = []
    while len(lines) < count:
        request = f"chatcmpl-{chance.getrandbits(128):032x}"
        received = f"Received request {request}: prompt: 'Why is the sky blue?', params: SamplingParams(n=1, top_p=1.0)"
        lines += logged(API, "INFO", received, f"Added request {request}.", source="logger.py:41")
        lines.append(f'INFO:     10.0.0.{chance.randrange(255)}:40000 - "POST /v1/chat/completions HTTP/1.1" 200 OK')
        if chance.random() < 0.05:
            lines += [*stats(running=chance.randrange(40)), 'INFO:     10.0.0.1:41000 - "GET /health HTTP/1.1" 200 OK']
        if chance.random() < 0.02:
            lines += logged(API, "INFO", f"Aborted request {request}.", source="async_llm.py:300")
    return lines[:count]


def as_bytes(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def scan(*parts):
    """Each part is bytes, one line, or a list of lines."""
    scanner = LogScanner()
    for part in parts:
        scanner.feed(part if isinstance(part, bytes) else as_bytes([part] if isinstance(part, str) else part))
    scanner.finish()
    return scanner


def shows_life(line):
    """Whether the line puts an error before it in doubt."""
    return cause(SERVING, worker_error(OOM), line) == "none"


def cause(*parts):
    return scan(*parts).diagnose().cause.value
