"""How much the shield can carry, given its file descriptors and the memory of its host."""

import contextlib
import resource
from dataclasses import replace

from vguard.shield.config import ShieldLimits

_CONNECTION_BYTES = 256 * 2**10  # allowed for each client: its buffers on both sides, and a small body
_MIN_CONNECTIONS = 1024


def within_memory(limits: ShieldLimits, memory: int) -> ShieldLimits:
    """Connections may take an eighth of `memory`, and kept bodies a sixteenth."""
    connections = max(memory // 8 // _CONNECTION_BYTES, _MIN_CONNECTIONS)
    return replace(
        limits, connections=min(limits.connections, connections), kept_bytes=min(limits.kept_bytes, memory // 16)
    )


def within_descriptors(limits: ShieldLimits, descriptors: int) -> ShieldLimits:
    """A request needs one descriptor for its client and one for vLLM.

    If they are scarce, clients get two thirds. So more can connect than are forwarded, and a probe finds room.
    """
    descriptors = max(descriptors, 3)
    connections = min(limits.connections, descriptors * 2 // 3)
    return replace(limits, connections=connections, forwarded=min(limits.forwarded, descriptors - connections))


def raise_open_file_limit() -> int:
    """Raises this process's soft limit as far as allowed, and returns it."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
