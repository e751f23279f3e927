#!/usr/bin/env bash
# Runs a command with what the image otherwise sets up in its own entry point, or only for interactive shells.
root=${NANO_IMAGE_ROOT:-} # for tests
ascend=$root/usr/local/Ascend

load() {
    # shellcheck source=/dev/null
    [[ -f $1 ]] && source "$1" "${2:-}"
}
load "$ascend/ascend-toolkit/set_env.sh"
for triton_compiler in "$ascend"/cann-*/share/info/ascendnpu-ir/bin/set_env.sh; do
    load "$triton_compiler"
done
load "$ascend/nnal/atb/set_env.sh" --cxx_abi=1 # that of torch 2.7 and later

driver=$ascend/driver/lib64 # mounted from the host
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$driver:$driver/common:$driver/driver:/usr/local/lib
for jemalloc in "$root/usr/lib/$(uname -m)-linux-gnu/libjemalloc.so.2" "$root/usr/lib64/libjemalloc.so.2"; do
    [[ -f $jemalloc ]] && export LD_PRELOAD=$jemalloc${LD_PRELOAD:+:$LD_PRELOAD}
done
# The 310P's image starts daemons in this one.
[[ -f $root/usr/local/bin/entrypoint.sh ]] && exec bash "$root/usr/local/bin/entrypoint.sh" "$@"
exec "$@"
