# shellcheck shell=bash
# Sourced by the other scripts: goes to the top of the checkout, and sets up what they need there.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# need_venv [EXTRAS]: .venv, with this checkout installed in it.
need_venv() {
  local stamp
  stamp=".venv/installed${1:+-$1}"
  [ "$(cat "$stamp" 2>/dev/null)" != "$PWD $(cksum <pyproject.toml)" ] || return 0
  echo "Installing vguard in $PWD/.venv" >&2
  python3 -m venv .venv
  .venv/bin/python -m pip install -q uv
  .venv/bin/uv pip install -q --native-tls -p .venv/bin/python -e ".${1:+[$1]}"
  echo "$PWD $(cksum <pyproject.toml)" | tee .venv/installed >"$stamp" # with extras, it also does for none
}

# need_cpu_vllm: real vLLM for the CPU, in the folder that VGUARD_TEST_VLLM then names.
need_cpu_vllm() {
  if [ -z "${VGUARD_TEST_VLLM:-}" ]; then
    export VGUARD_TEST_VLLM=$PWD/.venv-vllm
    tests/cpu_vllm/install.sh "$VGUARD_TEST_VLLM"
  fi
}
