"""A scriptable NVIDIA driver: the real `pynvml` loads `stub.c` as its libnvidia-ml.so.1.

Use the fixture `nvml`, and give `nvml.env` to the vguard process or to the `Launch`:

    nvml.add(count=2)                              # two idle 80 GiB GPUs
    nvml.set(1, used=70 * GIB, processes={4242: 70 * GIB})
    nvml.xid(0, 79)
    nvml.fail(LOST, gpu=0)                         # or NOT_SUPPORTED, HANG, CRASH; for one `call` or for all
    nvml.heal()

Each change shows in the next call, also in a process that is already running.
"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

GIB = 2**30
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, NO_SUCH_FUNCTION = 3, 4, 9, 13
LOST, RESET_REQUIRED, VERSION_MISMATCH, UNKNOWN = 15, 16, 18, 999
HANG, CRASH = "hang", "crash"

_HEALTHY = {
    "name": "NVIDIA H100 80GB HBM3",
    "total": 80 * GIB,
    "reserved": 0,
    "used": 0,
    "utilization": 0,
    "temperature": 35,
    "slows_at": 89,
    "major": 9,
    "minor": 0,
    "ecc_errors": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "recovery_action": 0,
    "processes": {},
}


class Driver:
    def __init__(self, library_dir, state):
        self._state = state
        self._devices, self._failures, self._xids = {}, {}, []
        path = os.pathsep.join(filter(None, [str(library_dir), os.environ.get("LD_LIBRARY_PATH")]))
        self.env = {"LD_LIBRARY_PATH": path, "NVML_STUB": str(state)}
        self._write()

    def add(self, count=1, **values):
        for _ in range(count):
            index = sum(key < 100 for key in self._devices)
            self._devices[index] = {**_HEALTHY, "uuid": f"GPU-{index:x}a5e0000-1111-2222-3333-444444444444"}
            self.set(index, **values)

    def add_mig(self, gpu, **values):
        """Splits off one more instance, and returns the id to use with `set`, `fail` and `uuid`."""
        key = 100 * (gpu + 1) + sum(key // 100 == gpu + 1 for key in self._devices)
        self._devices[key] = {
            **dict.fromkeys(_HEALTHY),
            "uuid": f"MIG-{key}e0000-1111-2222-3333-444444444444",
            "name": "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
            "total": 10 * GIB,
            "reserved": 0,
            "used": 0,
        }
        self.set(key, **values)
        return key

    def set(self, gpu, **values):
        """None makes a value NotSupported. `processes` maps a pid to its bytes, or to None."""
        assert set(values) <= set(self._devices[gpu]), "no such value"
        self._devices[gpu].update(values)
        self._write()

    def uuid(self, gpu):
        return self._devices[gpu]["uuid"]

    def xid(self, gpu, code, instance=0xFFFFFFFF):
        """Seen only by a process that has already started NVML."""
        self._xids.append(f"{gpu} {code} {instance}")
        self._write()

    def fail(self, how, call="*", gpu=None):
        self._failures[f"fail.{call}" if gpu is None else f"{gpu}.fail.{call}"] = how
        self._write()

    def heal(self):
        self._failures.clear()
        self._write()

    def _write(self):
        lines = {**self._failures, **{f"xid.{n}": xid for n, xid in enumerate(self._xids)}}
        for key, device in self._devices.items():
            lines.update({f"{key}.{name}": value for name, value in device.items() if name != "processes"})
            for n, (pid, used) in enumerate((device["processes"] or {}).items()):
                lines[f"{key}.process.{n}"] = f"{pid} {2**64 - 1 if used is None else used}"
        draft = self._state.with_suffix(".new")
        draft.write_text("".join(f"{name} {value}\n" for name, value in lines.items() if value is not None))
        draft.replace(self._state)


def build_library(folder, compiler="cc"):
    source = Path(__file__).with_name("stub.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-Wall", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    compiler = shutil.which("cc") or shutil.which("gcc") or pytest.skip("the NVML stub needs a C compiler")
    return build_library(tmp_path_factory.mktemp("nvml"), compiler)


@pytest.fixture
def nvml(nvml_library, tmp_path):
    """A driver with no GPU yet."""
    return Driver(nvml_library, tmp_path / "nvml.state")
