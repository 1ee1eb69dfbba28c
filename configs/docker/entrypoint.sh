#!/bin/sh
# Takes the arguments that the base image takes, and becomes vguard, which is then PID 1.
set -eu

# Up to 0.11.0 the image ran the API server's module. That takes `--model X`, which `vllm serve` refused then.
case "${1:--}" in
-*)
    case "$(vguard --version 2>/dev/null | tail -n 1)" in
    0.[2-9].* | 0.10.* | 0.11.0*) exec vguard run -- python3 -m vllm.entrypoints.openai.api_server "$@" ;;
    esac
    ;;
esac
exec vguard serve "$@"
