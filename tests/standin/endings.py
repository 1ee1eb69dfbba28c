"""Ways for the stand-in to die."""

from tests.standin.server import ENGINE_DEAD, STAMP


def engine_error(last_line, function="execute_model", ends="exit 0"):
    """An exception in the engine, and what vLLM prints after one."""
    lines = [
        "EngineCore encountered a fatal error.",
        "Traceback (most recent call last):",
        '  File "/opt/vllm/v1/engine/core.py", line 493, in run_engine_core',
        "    engine_core.run_busy_loop()",
        f'  File "/opt/vllm/v1/worker/gpu_model_runner.py", line 1200, in {function}',
        "    output = self.model(**inputs)",
        last_line,
    ]
    return {"log": [f"ERROR {STAMP} [core.py:502] {line}" for line in lines] + ENGINE_DEAD, "ends": ends}


GPU_OOM = engine_error(
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. "
    "GPU 0 has a total capacity of 79.11 GiB of which 312.00 MiB is free."
)
ENGINE_BUG = engine_error("KeyError: 'cmpl-7'")
RAY_TIMEOUT = engine_error(
    "ray.exceptions.RayChannelTimeoutError: System error: If the execution is expected to take a long time, "
    "increase RAY_CGRAPH_get_timeout which is currently 10 seconds."
)
