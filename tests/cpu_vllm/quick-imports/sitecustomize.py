"""On PYTHONPATH in the tests, and not in the benchmarks. vLLM's imports make millions of objects and little garbage."""

import gc
import os
import sys

if os.path.exists(os.path.join(sys.prefix, "bin", "vllm")):  # vguard's interpreter stays as users have it
    gc.set_threshold(200_000)
