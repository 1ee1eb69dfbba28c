#!/bin/bash
# bench.sh [--trials N] [--write]: vguard beside standard-supervisor on real vLLM. Run it on a quiet machine.
set -euo pipefail
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
need_venv dev,bench
need_cpu_vllm
exec tests/cpu_vllm/isolated.sh .venv/bin/python -m scripts.bench "$@"
