"""Replaces the engine by one that runs each step on CUDA, and logs PyTorch's errors as vLLM does. Key of the step:

command   runs tests/gpu/cuda_user.py in a Python that has PyTorch

It holds `--kv-cache-memory-bytes` on the GPU. Each engine that has loaded adds its `pid`, `cache` and `batch` to
`engines.jsonl`. The file `next_step.json`, if the test writes it, says what the next step does:

full_batch     runs out of memory, unless `--max-num-batched-tokens` is 1024 or less
busy_seconds   keeps the GPU busy until `release()`, but no longer than that
position       reads there, in a table of eight
"""

import os
import signal
import socket

from tests.standin.server import ENGINE_DEAD, fork


def setup(server):
    os.kill(server.children[0], signal.SIGKILL)
    os.waitpid(server.children[0], 0)
    server.engine_link.close()

    cache, batch = server.arg("--kv-cache-memory-bytes"), server.arg("--max-num-batched-tokens")
    server.engine_link, far_end = socket.socketpair()
    far_end.set_inheritable(True)
    command = [*server.step["command"], "engine", str(far_end.fileno()), cache, batch, str(server.home)]
    server.children[0] = fork(os.execv, command[0], command)
    far_end.close()
    if not server.engine_link.recv(1):
        server.end({"log": ENGINE_DEAD, "ends": "exit 1"})
    server.record("engines.jsonl", {"pid": server.children[0], "cache": int(cache), "batch": int(batch)})
