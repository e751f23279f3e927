#!/usr/bin/env bash
# Installs a release of vLLM by its number, such as 0.37, and says what it breaks. Further arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
release=${1:?usage: scripts/try_vllm.sh RELEASE}
exec scripts/test.sh --quick "--vllm=$release" --tb=short --show-capture=no "${@:2}"
