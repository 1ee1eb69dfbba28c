#!/bin/bash
# bench.sh [PART...] [--trials N] [--write]: takes the figures of docs/benchmarks.md. Run it on a quiet machine.
set -euo pipefail
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
need_venv dev,bench
bench=(.venv/bin/python -m scripts.bench "$@")
# These need no vLLM, so it is not installed for them alone.
if [[ " $* " =~ \ (output|explain|-h|--help)\  && ! " $* " =~ \ (outage|overhead|idle|busy|check|shield)\  ]]; then
  exec "${bench[@]}"
fi
need_cpu_vllm
exec tests/cpu_vllm/isolated.sh "${bench[@]}"
