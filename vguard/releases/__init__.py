"""All that differs between releases of vLLM."""
