"""Statuses and incidents for the reporters' tests."""

import asyncio
import time
from dataclasses import replace

import pytest

from vguard.core.failure import Cause, Evidence
from vguard.core.gpu import Gpu
from vguard.core.launch import Change
from vguard.core.status import ActiveWarning, Incident, NextStart, Status, WarningKind

FEWER = Change("--max-num-seqs", 256, 64, "less memory for each step")
OOM = Incident(
    id="20260603-091541-1",
    time=1780478141.0,
    cause=Cause.GPU_OOM,
    phase="serving",
    summary="CUDA out of memory on GPU 0",
    action="restarting with less memory",
    advice="Lower --gpu-memory-utilization.",
    evidence=(Evidence(7, "torch.OutOfMemoryError: CUDA out of memory."),),
    changes=(FEWER,),
)
OVERLOADED = ActiveWarning(WarningKind.OVERLOADED, "38 requests wait", 1780478200.0)
STARTING = Status(name="8000", state="starting", pid=41, started_at=1780478000.0, vllm_version="0.35.0")
SERVING = replace(STARTING, state="serving", serving_since=1780478100.0)
RESTARTING = replace(STARTING, state="restarting", reason="gpu_oom", restarts=1, incidents=(OOM,))
# Has something for every metric.
EVENTFUL = replace(
    SERVING,
    restarts=3,
    restarts_by_cause={"gpu_oom": 2, "hang": 1},
    degraded=(FEWER,),
    incidents=(OOM,),
    outage_seconds=71.5,
    warnings=(OVERLOADED,),
    next_start=NextStart("standby", "ready"),
    gpus=(Gpu(2, "GPU-aa", "H100", total=80 * 2**30, used=72 * 2**30), Gpu(3, "GPU-bb", "GB10")),
    shield={"held": 4, "replayed": 2, "continued": 1, "quarantined": 0},
)


async def until(condition, what):
    """`wait_for`, but the loop goes on turning."""
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            pytest.fail(f"waited 60 s for {what}")
        await asyncio.sleep(0.01)
