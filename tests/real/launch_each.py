"""Run by vLLM's interpreter: imports vLLM once, then forks its real command line for each request on stdin.

Its arguments name further modules to import. A request is a JSON line: `argv`, `env`, `log`, and `shm`
for a /dev/shm of that size. The child's pid goes to the file `log`.pid, and its exit status to `log`.status.
"""

import ctypes
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

CLONE_NEWNS = 0x20000


def enter(request):
    os.setsid()
    output = os.open(request["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if request["shm"]:
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={request['shm']}", "tmpfs", "/dev/shm"], check=True)
    os.environ.update(request["env"])
    sys.argv = ["vllm", "serve", *request["argv"]]


if __name__ == "__main__":
    for module in ("vllm.entrypoints.cli.main", "vllm.entrypoints.cli.serve", *sys.argv[1:]):
        importlib.import_module(module)
    for request in map(json.loads, sys.stdin):
        if not (pid := os.fork()):
            enter(request)
            sys.exit(sys.modules["vllm.entrypoints.cli.main"].main())
        Path(request["log"] + ".pid").write_text(str(pid))
        Path(request["log"] + ".status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
