"""Reading and editing vLLM's arguments; its version, defaults and model files."""
