"""As much of `torch` as cuda_user.py calls. The errors are worded as in PyTorch 2.13's build for CUDA."""

import functools
import json
import os
import socket
import sys
import time
from types import SimpleNamespace

__version__ = "2.13.0+rehearsal"
version = SimpleNamespace(cuda="13.0")
uint8 = "uint8"

_ADVICE = (
    "CUDA kernel errors might be asynchronously reported at some other API call, so the stacktrace below might be "
    "incorrect.\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1\n"
)


class OutOfMemoryError(RuntimeError):
    pass


class AcceleratorError(RuntimeError):
    pass


def _exchange(stream, call, value):
    print(json.dumps([os.getpid(), call, value]), file=stream, flush=True)
    return json.loads(stream.readline())


@functools.cache
def _context():
    stream = socket.create_connection(("127.0.0.1", int(os.environ["FAKE_CUDA_PORT"]))).makefile("rw")
    if error := _exchange(stream, "open", os.environ.get("CUDA_VISIBLE_DEVICES")):
        raise AcceleratorError(f"CUDA error: {error}\n{_ADVICE}")
    return stream


def _driver(call, value=None):
    return _exchange(_context(), call, value)


class Tensor:
    def __init__(self, values):
        _context()
        self._values = values  # None after a kernel has failed, which shows only when the result is asked for

    def __getitem__(self, positions):
        if all(position < len(self._values) for position in positions._values):
            return Tensor([self._values[position] for position in positions._values])
        print(
            "/pytorch/aten/src/ATen/native/cuda/IndexKernel.cu:111: operator(): block: [0,0,0], thread: [0,0,0] "
            'Assertion `-sizes[i] <= index && index < sizes[i] && "index out of bounds"` failed.',
            file=sys.stderr,
        )
        _driver("xid", 43)
        return Tensor(None)

    def item(self):
        if self._values is None:
            raise AcceleratorError(f"CUDA error: device-side assert triggered\n{_ADVICE}")
        _driver("utilization", 0)
        return self._values[0]


def tensor(data, *, device):
    return Tensor(data)


def ones(size, *, device):
    return Tensor([1.0] * size)


def empty(size, *, dtype, device):
    if _driver("allocate", size):
        return Tensor([])
    asked, free, total = (f"{amount / 2**30:.2f} GiB" for amount in (size, *_driver("memory")))
    raise OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of {total} of which {free} is "
        "free. Of the allocated memory 2.00 GiB is allocated by PyTorch, and 2.00 MiB is reserved by PyTorch but "
        "unallocated. If reserved but unallocated memory is large try setting "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.  See documentation for Memory "
        "Management  (https://docs.pytorch.org/docs/stable/notes/cuda.html"
        "#optimizing-memory-usage-with-pytorch-cuda-alloc-conf)"
    )


cuda = SimpleNamespace(
    mem_get_info=lambda: tuple(_driver("memory")),
    get_device_properties=lambda device: SimpleNamespace(major=9, minor=0, uuid=_driver("uuid")),
    _sleep=lambda cycles: _driver("utilization", 100),
    synchronize=lambda: time.sleep(0.05),
)
