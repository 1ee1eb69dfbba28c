"""The next start, prepared while vLLM serves."""
