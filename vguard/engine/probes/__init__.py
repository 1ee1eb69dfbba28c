"""HTTP requests that ask vLLM how it is."""
