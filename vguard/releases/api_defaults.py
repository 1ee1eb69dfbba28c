"""Defaults of vLLM's HTTP server that the shield has to match. `features.py` explains the form."""

from vguard.releases.features import Feature

COMPLETION_MAX_TOKENS = 16  # at /v1/completions, for a request that names no limit

# `"max_tokens": null` at /v1/completions means that default. Before, the engine was given no such limit.
NULL_MAX_TOKENS_IS_THE_DEFAULT = Feature(
    "0.24.0 entrypoints/openai/completion/protocol.py: normalize_null_max_tokens", since="0.24"
)
# Without --allowed-origins, a page of any origin may read the answers. Later, none may.
ALLOWS_ANY_ORIGIN = Feature("0.31.0 entrypoints/launchers/cli_args.py: allowed_origins", until="0.32")
