#!/usr/bin/env bash
# Installs what the tests need and runs them, in two lanes. Arguments go to pytest; `-m slow` selects the slow suite.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE # each of vLLM's processes would compile its sources again
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# suite VENV PYTEST_ARGUMENTS...
suite() {
    local venv=$1 status=0
    shift
    echo "== $(basename "$venv"): $*"
    # Two versions that share a cache evict each other's entries.
    VLLM_CACHE_ROOT=$venv/cache OMP_NUM_THREADS=1 \
        "$venv/bin/python" -m pytest -q -p no:cacheprovider --basetemp "$(mktemp -d -p "$scratch")" "$@" || status=$?
    [[ $status == 0 || $status == 5 ]] || touch "$scratch/failed" # 5: the arguments select no test here
}

# With no device visible, vLLM keeps Triton, whose interpreter needs none.
cuda_suite() {
    VLLM_PLUGINS=nano_int8 TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES='' suite "$1" tests/cuda "${@:2}"
}

newest=$(scripts/environment.sh vllm-0.32)
(
    oldest=$(scripts/environment.sh vllm-0.23)
    suite "$oldest" tests/engine "$@"
    [[ $(uname -m) == x86_64 ]] || exit 0
    vendors=$(scripts/environment.sh ascend-0.23)
    suite "$vendors" tests/ascend "$@"
    if [[ " $* " == *" -m slow "* ]]; then # the same tests on the newest stable series
        suite "$(scripts/environment.sh ascend-0.30)" tests/ascend
    fi
    cuda_suite "$vendors" "$@" # that environment has vLLM's CUDA wheel
    # vLLM's official wheels are put before the CPU build of 0.32, whose dependencies they borrow.
    for version in 0.32 0.35; do
        source=$PWD/.venvs/vllm-$version-source
        [[ -d $source/vllm ]] || .venvs/uv/bin/uv pip install --quiet --python "$newest/bin/python" --no-deps \
            --target "$source" "vllm==$version.0"
        PYTHONPATH=$source cuda_suite "$newest" "$@"
    done
    PYTHONPATH=$source VLLM_TARGET_DEVICE=cpu NANO_LOADING_TESTS=1 suite "$newest" tests/loading "$@"
) >"$scratch/log" 2>&1 &
suite "$newest" tests "$@"
wait $! || touch "$scratch/failed"
cat "$scratch/log"
[[ ! -e $scratch/failed ]]
