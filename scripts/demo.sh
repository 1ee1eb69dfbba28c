#!/bin/bash
# Shows vguard at work on real vLLM: a start, a completion, and a streamed tool call during which the engine is killed.
# The diagnosis and a degraded restart follow, and the call goes on.
set -euo pipefail
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
need_venv ""

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q '^GPU'; }
runs_on_cpu() {
  [[ $(.venv/bin/vguard --vllm "$1" --version) == *+cpu ]] ||
    compgen -G "$(dirname "$(realpath "$1")")/../lib/*/site-packages/vllm_torch_kernels.py" >/dev/null
}

vllm=${VGUARD_VLLM:-$(command -v vllm || true)}
model=HuggingFaceTB/SmolLM2-135M-Instruct
args=(--enforce-eager --max-model-len 1024 --max-num-seqs 128)
if has_gpu; then
  if [ -z "$vllm" ]; then
    echo "Installing vLLM in $PWD/.venv-vllm-gpu" >&2
    python3 -m venv .venv-vllm-gpu
    .venv/bin/uv pip install -q --native-tls -p .venv-vllm-gpu/bin/python vllm
    vllm=$PWD/.venv-vllm-gpu/bin/vllm
  fi
  args+=(--gpu-memory-utilization 0.5)
else
  if [ -z "$vllm" ] || ! runs_on_cpu "$vllm"; then
    need_cpu_vllm
    vllm=$VGUARD_TEST_VLLM/bin/vllm
  fi
  # shellcheck source=tests/cpu_vllm/settings.sh
  . tests/cpu_vllm/settings.sh
  beside=$(dirname "$(dirname "$(realpath "$vllm")")")/models/smol
  if [ -d "$beside" ]; then model=$beside; else unset HF_HUB_OFFLINE; fi
  args+=(--dtype float32 --kv-cache-memory-bytes 256M)
fi
exec .venv/bin/python scripts/demo.py "$vllm" "$model" "${args[@]}"
