"""On a CPU, the V2 runner's kernels run in Triton's interpreter, which spends most of its time on two chores."""

import dataclasses
import os

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def speed_up_tritons_interpreter():
    if not IS_INTERPRETED:
        return
    from triton.runtime import interpreter

    # It computes every integer sum again in 64 bits, for an assertion that is off.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches the language again for each call of a function within a kernel.
    patch_language, patched = interpreter._patch_lang, set()

    def launch(executor, *args, launch=interpreter.GridExecutor.__call__, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch, patch_once

    # Before 0.36 a CPU uses vLLM's Triton kernel for top-k and top-p, which the interpreter cannot run at all.
    from vllm.v1.sample.ops import topk_topp_sampler as sampler

    sampler.apply_top_k_top_p_triton = lambda logits, k, p, **_: sampler.apply_top_k_top_p_pytorch(logits, k, p)
