"""The names of vLLM's engine metrics, after the `vllm:` prefix. They are declared in v1/metrics/loggers.py."""

GENERATED_TOKENS = "generation_tokens_total"
PROMPT_TOKENS = "prompt_tokens_total"
CACHE_USED = (
    "kv_cache_usage_perc",  # from 0.9.2
    "gpu_cache_usage_perc",  # its earlier name, gone in 0.12
)
# An engine that works moves at least one of these.
PROGRESS = (GENERATED_TOKENS, PROMPT_TOKENS, "iteration_tokens_total_count", *CACHE_USED)
WAITING = "num_requests_waiting"
REQUESTS = ("num_requests_running", WAITING)
WAITING_BY_REASON = "num_requests_waiting_by_reason"  # only in later releases
PREEMPTIONS = "num_preemptions_total"
SLEEP_STATE = "engine_sleep_state"  # from 0.11.1
FIRST_TOKENS = "time_to_first_token_seconds_count"
FINISHED = "request_success_total"
CORRUPTED = "corrupted_requests_total"  # only in later releases, and with VLLM_COMPUTE_NANS_IN_LOGITS=1
# In v1/spec_decode/metrics.py.
DRAFTED = "spec_decode_num_draft_tokens_total"
ACCEPTED = "spec_decode_num_accepted_tokens_total"
