# shellcheck shell=bash
# Sourced by the other scripts: goes to the top of the checkout, and sets up what they need there.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# quickest_python: python3. If that was built without optimizations, as pyenv's is, the system's build of the same
# version takes its place: the tests start hundreds of interpreters.
quickest_python() {
  local system
  system=$(python3 -c 'import sys, sysconfig
if "--enable-optimizations" not in (sysconfig.get_config_var("CONFIG_ARGS") or ""):
    print("/usr/bin/python%d.%d" % sys.version_info[:2])')
  if [ -x "$system" ] && "$system" -c 'import ensurepip' 2>/dev/null; then echo "$system"; else echo python3; fi
}

# need_venv [EXTRAS]: .venv, with this checkout installed in it.
need_venv() {
  local stamp
  stamp=".venv/installed${1:+-$1}"
  [ "$(cat "$stamp" 2>/dev/null)" != "$PWD $(cksum <pyproject.toml)" ] || return 0
  echo "Installing vguard in $PWD/.venv" >&2
  # Made again by another Python, it would be a mix of both.
  if [ -x .venv/bin/python ]; then .venv/bin/python -m venv .venv; else "$(quickest_python)" -m venv .venv; fi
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
