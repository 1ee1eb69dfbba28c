"""vguard supervises vLLM. The command line is its interface; every Python module here is internal."""

__version__ = "0.1.0"
