"""The names of vLLM's engine metrics, after the `vllm:` prefix. They are declared in v1/metrics/loggers.py."""

GENERATED_TOKENS = "generation_tokens_total"
# An engine that works moves at least one of these.
PROGRESS = (
    GENERATED_TOKENS,
    "prompt_tokens_total",
    "iteration_tokens_total_count",
    "kv_cache_usage_perc",  # from 0.9.2
    "gpu_cache_usage_perc",  # its earlier name, gone in 0.12
)
REQUESTS = ("num_requests_running", "num_requests_waiting")
SLEEP_STATE = "engine_sleep_state"  # from 0.11.1
