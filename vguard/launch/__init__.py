"""Finding vLLM, and reading and editing its arguments."""
