"""Who a process that NVML lists is. In a container the id may be the host's, so the answer is only ever a hint."""

from itertools import pairwise
from pathlib import Path

_DAEMON_MODULE = "vllm.model_executor.model_loader.weight_cache.daemon"


def is_preload_daemon(pid: int) -> bool:
    """`vllm preload` starts one child for each GPU, and the children hold the weights."""
    try:
        if _runs_preload(pid):
            return True
        parent = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
        return _runs_preload(parent)
    except (OSError, ValueError, IndexError):
        return False


def _runs_preload(pid: int) -> bool:
    words = Path(f"/proc/{pid}/cmdline").read_bytes().decode(errors="replace").split("\0")
    return _DAEMON_MODULE in words or any(
        second == "preload" and first.rpartition("/")[2] in ("vllm", "vllm.entrypoints.cli.main")
        for first, second in pairwise(words)
    )
