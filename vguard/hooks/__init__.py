"""The only code that runs inside vLLM. Nothing imports it: vguard puts this folder on vLLM's PYTHONPATH."""
