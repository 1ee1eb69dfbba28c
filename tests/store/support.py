"""Values to store, and a real file system to break."""

import contextlib
import errno
import os
import subprocess
from pathlib import Path

import pytest

from vguard.core.failure import Cause, Evidence, Hint, LoggedFigures
from vguard.core.gpu import Gpu, GpuProcess
from vguard.core.history import AppliedRemedy, History, PastFailure
from vguard.core.launch import Change
from vguard.core.status import Incident, Status

GIB = 2**30
CUT = Change("--gpu-memory-utilization", 0.9, 0.85, "gpu_oom: leaves more GPU memory free")
GPU = Gpu(0, "GPU-0a", "NVIDIA H100", 80 * GIB, 72 * GIB, 8 * GIB, 97, 64, (9, 0), 2, "lost", (GpuProcess(7, GIB),), 1)
INCIDENT = Incident(
    id="20260101-120000",
    time=1767268800.0,
    cause=Cause.GPU_OOM,
    phase="serving",
    summary="CUDA out of memory. Tried to allocate 1.50 GiB",
    action="the next start leaves more GPU memory free",
    advice="Lower --gpu-memory-utilization.",
    evidence=(Evidence(41, "torch.OutOfMemoryError: CUDA out of memory."), Evidence(None, "GPU 0 had 8.0 GiB free")),
    details=("pid 7: running",),
    changes=(CUT,),
    gpus=(GPU,),
    vllm_version="0.35.0",
    vguard_version="1.0.0",
    command="vllm serve some/model --max-num-seqs 64 --gpu-memory-utilization=0.85",
    outage_seconds=42.5,
)
STATUS = Status(
    name="8000",
    state="serving",
    pid=6,
    started_at=1767265200.0,
    reason="vLLM answers",
    serving_since=1767268842.5,
    restarts=1,
    restarts_by_cause={"gpu_oom": 1},
    degraded=(CUT,),
    fixes=(Change("RAY_CGRAPH_get_timeout", "10", "300", "a long step would end the engine"),),
    incidents=(INCIDENT,),
    outage_seconds=42.5,
    gpus=(GPU,),
    hangs_unseen="the model answers no small request",
    shield={"held": 3, "replayed": 2, "continued": 1, "quarantined": 0},
    vllm_pid=7,
    vllm_version="0.35.0",
    address="http://127.0.0.1:8000",
)
FAILURE = PastFailure(Cause.GPU_OOM, "serving", 1767268800.0)
FIGURES = LoggedFigures(8192, 32768, 15.0, 50.5, 400000, 79.1, 30000, 190, 40, 3000, 2496, "image", 3)
HISTORY = History(
    fingerprint="",
    served_at=1767268842.5,
    pinned_length=32768,
    first_peak=40,
    steps=(AppliedRemedy("headroom", FAILURE, (CUT,), (), (Hint.CUDA_GRAPH,), FIGURES, True),),
    spent=("headroom",),
    barred=(Change("--limit-mm-per-prompt", {"image": 4}, {"image": 3}, "multimodal_mismatch: at most image=3"),),
    failed_starts=("0123456789abcdef",),
    failures=(FAILURE,),
    retries=(PastFailure(Cause.RAY_CLUSTER, "startup", 1767268700.0),),
)


class Disk:
    """A small tmpfs in a mount namespace of its own, reached through the process that holds it."""

    def __init__(self, mount_point):
        mount_point.mkdir()
        script = (
            'mount -t tmpfs -o size=256k none "$0" && echo ready && while read o; do mount -o "$o" "$0"; echo; done'
        )
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        command = ["unshare", *user, "--mount", "sh", "-c", script, mount_point]
        self.holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        if self.holder.stdout.readline() != "ready\n":
            self.close()
            pytest.skip("needs a mount namespace")
        self.path = Path(f"/proc/{self.holder.pid}/root{mount_point}")

    def fill(self):
        with pytest.raises(OSError) as full, open(self.path / "filler", "ab", buffering=0) as filler:
            while True:
                filler.write(b"x" * 4096)
        assert full.value.errno == errno.ENOSPC

    def free(self):
        (self.path / "filler").unlink()

    def make_read_only(self):
        print("remount,bind,ro", file=self.holder.stdin, flush=True)
        self.holder.stdout.readline()
        assert os.statvfs(self.path).f_flag & os.ST_RDONLY

    def close(self):
        self.holder.communicate()


@pytest.fixture
def disk(tmp_path):
    with contextlib.closing(Disk(tmp_path / "disk")) as disk:
        yield disk
