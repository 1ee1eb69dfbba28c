"""vLLM's output: passed on byte for byte, and scanned for a diagnosis."""
