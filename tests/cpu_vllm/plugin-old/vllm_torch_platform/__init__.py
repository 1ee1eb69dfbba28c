"""Test-only plugin: a CPU platform for PyPI's (CUDA) wheels of old vLLM. It runs the V1 engine's
GPU worker and model runner on plain torch. Small causal decoders only, with --enforce-eager."""

import sys


def register():
    sys.modules["vllm.cumem_allocator"] = None  # its import is allowed to be missing, but not to fail
    return f"{__name__}.platform.TorchPlatform"
