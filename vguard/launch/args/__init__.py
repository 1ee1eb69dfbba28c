"""vLLM's argument parser, mirrored without importing vLLM."""
