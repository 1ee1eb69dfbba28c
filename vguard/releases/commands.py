"""The subcommands of `vllm`."""

# Those of any known release, from `CMD_MODULES` in entrypoints/cli/main.py.
VLLM_COMMANDS = (
    *("serve", "chat", "complete", "bench", "collect-env", "run-batch"),
    *("launch", "preload", "snapshot", "download-kernels"),
)
