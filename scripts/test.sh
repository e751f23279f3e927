#!/usr/bin/env bash
# Installs what the tests need and runs them: all on the newest vLLM, the engine's on the oldest too.
# Arguments go to pytest; `-m slow` selects the slow suite.
set -euo pipefail
cd "$(dirname "$0")/.."
newest=$(scripts/environment.sh vllm-0.32)
oldest=$(scripts/environment.sh vllm-0.23)
unset PYTHONDONTWRITEBYTECODE # each of vLLM's processes would compile its sources again
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

# Two versions that share a cache evict each other's entries.
suite() {
    local venv=$1
    shift
    echo "== $(basename "$venv")"
    VLLM_CACHE_ROOT=$venv/cache OMP_NUM_THREADS=1 \
        "$venv/bin/python" -m pytest -q -p no:cacheprovider --basetemp "$logs/$(basename "$venv")" "$@"
}

status=0
suite "$oldest" tests/engine "$@" >"$logs/oldest.log" 2>&1 &
suite "$newest" tests "$@" || status=$?
wait $! || status=$?
cat "$logs/oldest.log"
exit $status
