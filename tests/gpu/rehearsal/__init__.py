"""A made-up GPU, on which the ordinary suites run the GPU tests' own code.

`fake_torch.py` tells a `Rehearsal` what it does, and that shows it in the NVML stub.
"""

import contextlib
import json
import os
import shutil
import socketserver
import sysconfig
import threading
import time
import venv
from dataclasses import dataclass
from pathlib import Path

from tests.nvml import GIB

CONTEXT = 400 * 2**20  # what a process holds before its first tensor
RESERVED = 500 * 2**20
RELEASE_SECONDS = 0.5  # from the end of a process until its memory is free
STRANGER = 2**22 + 1  # above any real pid


@dataclass(frozen=True)
class Layout:
    """A kind of machine. It has two GPUs, and the tests must keep to the second."""

    others: int = 0  # bytes that another job holds; it takes 1 GiB more with each process that comes
    pids: str | None = "ours"  # "host" in a container; None if NVML lists no process
    mig: bool = False
    mixed: bool = False  # the GPUs are of different kinds
    exclusive: bool = False  # the compute mode allows one process
    unified: bool = False  # NVML has no figures for the memory


LAYOUTS = {
    "shared-container": Layout(others=30 * GIB, pids="host"),
    "alone": Layout(),
    "shared": Layout(others=30 * GIB),
    "no-pids": Layout(pids=None),
    "mig": Layout(mig=True),
    "mixed": Layout(mixed=True),
    "exclusive": Layout(exclusive=True),
    "unified": Layout(unified=True),
}


class Rehearsal:
    """`environ` is that of a user on this machine, with a Python that has the fake torch first on PATH."""

    def __init__(self, folder, nvml, layout):
        self._nvml, self._layout, self._lock = nvml, layout, threading.RLock()
        self._held, self._others = {}, layout.others
        nvml.add(**({"name": "NVIDIA L4", "total": 24 * GIB} if layout.mixed else {}))
        nvml.add(reserved=RESERVED, **({"total": None} if layout.unified else {}))
        self._device = nvml.add_mig(1) if layout.mig else 1
        self._total = 10 * GIB if layout.mig else 80 * GIB - RESERVED
        self._name = nvml.uuid(self._device) if layout.mig else "1"
        self._show()

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda link, *_: self._serve(link))
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

        self._install(folder)
        self.python = folder / "bin/python3"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VGUARD_", "CUDA_"))}
        self.environ = inherited | nvml.env
        self.environ["PATH"] = str(folder / "bin")
        self.environ["CUDA_VISIBLE_DEVICES"] = f"{self._name},0"
        self.environ["FAKE_CUDA_PORT"] = str(self._server.server_address[1])

    def _install(self, folder):
        venv.create(folder, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
        shutil.copy(Path(__file__).with_name("fake_torch.py"), site / "torch.py")
        total = "[N/A]" if self._layout.unified else 81920
        smi = folder / "bin/nvidia-smi"
        smi.write_text(f"#!/bin/sh\necho '{self._nvml.uuid(1)}, NVIDIA H100 80GB HBM3, {total}'\n")
        smi.chmod(0o755)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def charge(self, held):
        """Shows that these pids hold that many bytes, and that no other of ours does."""
        with self._lock:
            self._held = held
            self._show()

    def _show(self):
        offset = 2**23 if self._layout.pids == "host" else 0
        processes = {pid + offset: used for pid, used in self._held.items()}
        processes |= {STRANGER: self._others} if self._others else {}
        listed = {"processes": processes if self._layout.pids else {}}
        self._nvml.set(self._device, used=sum(processes.values()), **listed)

    def _serve(self, link):
        """One process, from its first call to its end."""
        pid = None
        with contextlib.suppress(OSError), link.makefile("rw") as stream:
            for line in stream:
                pid, call, value = json.loads(line)
                with self._lock:
                    answer = getattr(self, f"_on_{call}")(pid, value)
                print(json.dumps(answer), file=stream, flush=True)
        time.sleep(0 if self._layout.exclusive or self._held.get(pid, 0) < GIB else RELEASE_SECONDS)
        with self._lock:
            self.charge({other: used for other, used in self._held.items() if other != pid})

    def _on_open(self, pid, visible):
        if visible not in (self._name, self._nvml.uuid(self._device)):
            return f"the tests may use only GPU {self._name}, not {visible}"
        if self._layout.exclusive and self._held:
            return "CUDA-capable device(s) is/are busy or unavailable"
        self._others += GIB if self._others else 0
        self.charge(self._held | {pid: CONTEXT})
        return None

    def _on_memory(self, pid, _):
        return self._total - self._others - sum(self._held.values()), self._total

    def _on_uuid(self, pid, _):
        return self._nvml.uuid(1).removeprefix("GPU-")

    def _on_allocate(self, pid, size):
        if fits := size <= self._on_memory(pid, None)[0]:
            self.charge(self._held | {pid: self._held[pid] + size})
        return fits

    def _on_utilization(self, pid, percent):
        if not self._layout.mig:
            self._nvml.set(self._device, utilization=percent)

    def _on_xid(self, pid, code):
        self._nvml.xid(1, code)
