"""Look at a running vLLM, and report what the judges in `policy` make of it."""
