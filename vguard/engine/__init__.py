"""The running vLLM: its process tree, its output and the probes that ask it."""
