"""The only code that calls PyTorch. It runs in PyTorch's Python, which may be old and has none of our packages.

describe                 prints a line of JSON about CUDA's first device, and about vLLM if that is installed
hold BYTES               takes that much memory until its input ends
engine FD BYTES TOKENS FOLDER   is the stand-in's engine: see tests/standin/cuda_engine.py
"""

import importlib.metadata
import json
import os
import socket
import sys
import time
import traceback
from pathlib import Path

import torch

LARGEST_BATCH_THAT_FITS = 1024
# A twentieth of a second or so. The driver ends a kernel that keeps a GPU with a display busy for seconds.
SPIN_CYCLES = 10**8


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def look_up(position):
    """A kernel that reads from a table of eight. Any other position fails its assert, which `item` then raises."""
    return torch.ones(8, device="cuda")[torch.tensor([position], device="cuda")].item()


def describe():
    if not torch.version.cuda:
        sys.exit(f"PyTorch {torch.__version__} is not built for CUDA")
    look_up(0)  # fails if this build has no kernels for the GPU
    free, total = torch.cuda.mem_get_info()
    device = torch.cuda.get_device_properties(0)
    found = {
        "torch": torch.__version__,
        "free": free,
        "total": total,
        "capability": [device.major, device.minor],
        "uuid": str(getattr(device, "uuid", "")),  # older releases do not give it
        "vllm": find_vllm(),
    }
    print(json.dumps(found))


def find_vllm():
    try:
        files = importlib.metadata.files("vllm") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    recorded = [Path(file.locate()) for file in files if file.parts[-2:] == ("bin", "vllm")]
    paths = [*recorded, Path(sys.executable).with_name("vllm")]
    return next((os.path.abspath(path) for path in paths if path.is_file()), None)


def hold(size):
    held = allocate(int(size))
    print("holding", flush=True)
    sys.stdin.read()
    del held


def step(folder, batch_tokens):
    order = take_order(folder)
    if order.get("full_batch"):
        # Far more than there is: the driver refuses it at once, and others on the GPU never run short.
        allocate(2**26 if batch_tokens <= LARGEST_BATCH_THAT_FITS else 16 * torch.cuda.mem_get_info()[1])
    until = time.monotonic() + order.get("busy_seconds", 0)
    while time.monotonic() < until and not Path(folder, "released").exists():
        torch.cuda._sleep(SPIN_CYCLES)
        torch.cuda.synchronize()
    look_up(order.get("position", 0))


def take_order(folder):
    path = Path(folder, "next_step.json")
    if not path.exists():
        return {}
    order = json.loads(path.read_text())
    path.unlink()
    return order


def engine(descriptor, cache_size, batch_tokens, folder):
    link, trouble = socket.socket(fileno=int(descriptor)), "EngineCore failed to start."
    try:
        cache = allocate(int(cache_size))
        look_up(0)
        link.send(b"r")
        trouble = "EngineCore encountered a fatal error."
        while token := link.recv(1):
            step(folder, int(batch_tokens))
            link.send(token)
        del cache
    except Exception:
        for line in [trouble, *traceback.format_exc().splitlines()]:
            print(f"ERROR {time.strftime('%m-%d %H:%M:%S')} [core.py:502] {line}", flush=True)
        os._exit(1)  # after a fault, freeing a tensor raises again


if __name__ == "__main__":
    {"describe": describe, "hold": hold, "engine": engine}[sys.argv[1]](*sys.argv[2:])
