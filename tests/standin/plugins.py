"""What the stand-in has of vLLM's plugin system. `install.py` copies this file to `vllm.v1.worker.worker_base`."""

import importlib.metadata
import os
from types import SimpleNamespace


class WorkerWrapperBase:
    def __init__(self, world_size):
        self.vllm_config = SimpleNamespace(
            parallel_config=SimpleNamespace(world_size=world_size),
            device_config=SimpleNamespace(device_type=os.environ.get("STANDIN_DEVICE", "cpu")),
        )

    def init_device(self):
        pass


def load_general_plugins():
    allowed = os.environ.get("VLLM_PLUGINS")
    for plugin in importlib.metadata.entry_points(group="vllm.general_plugins"):
        if allowed is None or plugin.name in allowed.split(","):
            plugin.load()()
