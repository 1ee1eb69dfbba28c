"""The Python modules by which vLLM's programs are recognised in a command line."""

COMMAND_LINE = "vllm.entrypoints.cli.main"  # what the `vllm` command runs
API_SERVERS = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry")
# Of `vllm preload`, 0.31 to 0.35. Its successor, vllm.preload.daemon, cannot be run by that name.
PRELOAD_DAEMON = "vllm.model_executor.model_loader.weight_cache.daemon"
