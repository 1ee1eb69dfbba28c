#!/bin/bash
# test.sh [--real | --all] [PYTEST ARGUMENTS]: the quick suite. With --real, as in CI, also the short soaks, the
# tests of installing, and those on real vLLM: on the newest release, and the main job on the oldest too. With --all,
# also the real ones that are too slow for that, and the releases between.
# test.sh --gpu: only the tests that need an NVIDIA GPU and PyTorch. See docs/developing.md.
set -euo pipefail
# shellcheck source=scripts/env.sh
. "$(dirname "$0")/env.sh"
case ${1:-} in
  --real) on_vllm="real and not install and not thorough" more_releases=$(head -n 1 tests/cpu_vllm/releases.txt) && shift ;;
  --all) on_vllm="real and not install" more_releases=$(head -n -1 tests/cpu_vllm/releases.txt) && shift ;;
  --gpu) shift && need_venv dev && exec .venv/bin/python -m tests.gpu "$@" ;;
  *) on_vllm= ;;
esac
need_venv dev
export PATH=$PWD/.venv/bin:$PATH # so vLLM is installed on the same Python
unset PYTHONDONTWRITEBYTECODE # the tests start hundreds of interpreters

# Most tests wait for timers, so more workers than cores pay off.
on_standin="not real and not install and not gpu"
[ -n "$on_vllm" ] || on_standin+=" and not lengthy"
pytest -n 6 --dist worksteal -m "$on_standin" "$@"
[ -n "$on_vllm" ] || exit 0

need_cpu_vllm
for version in $more_releases; do tests/cpu_vllm/install.sh "$VGUARD_TEST_VLLM-$version" "$version"; done
# A selection of tests may leave nothing to run in one of the groups, which pytest reports as status 5.
pytest -m install "$@" || (($? == 5 && $# > 0))
tests/cpu_vllm/isolated.sh pytest -n 3 --dist loadgroup -m "$on_vllm" --durations 10 "$@" || (($? == 5 && $# > 0))
