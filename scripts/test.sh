#!/bin/bash
# test.sh [--real] [PYTEST ARGUMENTS]: the quick suite; with --real, also the tests on real vLLM and of installing.
set -euo pipefail
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
real=false
if [ "${1:-}" = --real ]; then
  real=true
  shift
fi
need_venv dev
export PATH=$PWD/.venv/bin:$PATH
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of interpreters

# Most tests wait for timers, so more workers than cores pay off.
pytest -n 4 --dist worksteal -m "not real and not install" "$@"
$real || exit 0

need_cpu_vllm
# A selection of tests may leave nothing to run in one of the groups, which pytest reports as status 5.
pytest -m install "$@" || (($? == 5 && $# > 0))
tests/cpu_vllm/isolated.sh pytest -n 2 --dist loadgroup -m "real and not install" --durations 10 "$@" || (($? == 5 && $# > 0))
