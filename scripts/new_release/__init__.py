"""Brings vguard/releases/ up to a new release of vLLM, and lists what a person must then look at."""
