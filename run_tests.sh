#!/usr/bin/env bash
# Installs what the tests need, then runs the linters and the tests.
#   ./run_tests.sh                 lint, and every test but the slow ones
#   ./run_tests.sh --all           also the slow ones, as CI does
#   ./run_tests.sh tests/api -x    only pytest, with these arguments
set -euo pipefail
cd "$(dirname "$0")"
source scripts/venv.sh
# Many tests start a process, which would compile every import again.
unset PYTHONDONTWRITEBYTECODE

# The tools need no venv.
if [[ "${1:-}" == --all ]]; then
  scripts/install_tools.sh prism &
  scripts/install_tools.sh torch gcloud chromium &
fi
ensure_venv "${SHARDWRIGHT_TEST_VENV:-.venv-test}" '[array-record,heic,s3,search,train,test]' requirements/test-no-deps.txt

selection=()
if [[ "${1:-}" == --all ]]; then
  wait
  selection=(-m "slow or not slow")
  shift
fi
if [[ $# -eq 0 ]]; then
  ruff check .
  ruff format --check .
  mypy
  lint-imports
fi
exec python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
  ${selection[@]+"${selection[@]}"} "$@"
