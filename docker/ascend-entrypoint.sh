#!/usr/bin/env bash
# Runs a command with what the image otherwise sets up only for interactive shells.
for settings in /usr/local/Ascend/{ascend-toolkit,nnal/atb}/set_env.sh; do
    # shellcheck source=/dev/null
    [[ -f $settings ]] && source "$settings" ""
done
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/lib
for jemalloc in "/usr/lib/$(uname -m)-linux-gnu/libjemalloc.so.2" /usr/lib64/libjemalloc.so.2; do
    [[ -f $jemalloc ]] && export LD_PRELOAD=$jemalloc${LD_PRELOAD:+:$LD_PRELOAD}
done
exec "$@"
