#!/usr/bin/env bash
# vLLM's images take the arguments of `vllm serve`. Ours also take a whole command, such as `vllm-nano doctor`.
case ${1:-} in
    vllm-nano | vllm) exec "$@" ;;
    *) exec vllm serve "$@" ;;
esac
