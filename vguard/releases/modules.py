"""The Python modules by which vLLM's programs are recognised in a command line."""

COMMAND_LINE = "vllm.entrypoints.cli.main"  # what the `vllm` command runs
API_SERVERS = ("vllm.entrypoints.openai.api_server", "vllm.entrypoints.launchers.api_server.entry")
PRELOAD_DAEMON = "vllm.model_executor.model_loader.weight_cache.daemon"  # of `vllm preload`, from 0.31
