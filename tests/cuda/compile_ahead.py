"""Compiles our Triton kernel and vLLM's int8 matmul for real GPUs, which needs no driver. It cannot share a process
with Triton's interpreter."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm import scaled_mm_kernel

from vllm_nano_plugin.serving.backends.rotate_quantize import rotate_quantize_kernel


def assembly(kernel, types, constants, capability):
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=GPUTarget("cuda", capability, 32))
    assert compiled.metadata.shared <= 96 << 10
    return compiled.asm["ptx"]


for capability in (80, 90, 100, 120):
    types = dict.fromkeys(("x", "residual", "norm_weight", "rotation", "totals"), "*bf16")
    types |= {"codes": "*i8", "scales": "*fp32", "epsilon": "fp32"}
    constants = {"COLUMNS": 2560, "NORM": True, "BLOCK": 64, "BLOCKS": 16}
    assert "mma" in assembly(rotate_quantize_kernel, types, constants, capability)
    constants |= {"NORM": False, "residual": None, "norm_weight": None}
    assert "mma" in assembly(rotate_quantize_kernel, types, constants, capability)

    types = {"a_ptr": "*i8", "b_ptr": "*i8", "scale_a_ptr": "*fp32", "scale_b_ptr": "*fp32", "c_ptr": "*bf16"}
    constants = {f"BLOCK_SIZE_{name}": 64 for name in ("M", "N", "K", "SCALE_A", "SCALE_B")}
    constants |= {"ACCUMULATOR_DTYPE": triton.language.int32}
    constants |= {name: None for name in scaled_mm_kernel.arg_names if name.endswith("_ptr") and name not in types}
    switches = (parameter.name for parameter in scaled_mm_kernel.params if parameter.is_constexpr)
    constants = dict.fromkeys(switches, False) | constants  # newer releases have some for tensor descriptors
    assert ".s8.s8" in assembly(scaled_mm_kernel, types, constants, capability)
