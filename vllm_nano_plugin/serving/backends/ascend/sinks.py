"""Ascend's int8 matmul, in which a sink token's second term is one more row."""

import torch
import torch_npu

from ....kernels.ops import opaque
from ....numerics.activations import find_sinks
from ....numerics.rotation import rotate

# Picking out the sinks waits for the device, which a graph cannot do, and which a small step is not worth.
_MOST_DOUBLED_TOKENS = 128


# Opaque, since the number of rows depends on the values.
@opaque(lambda codes, scales, source, *rest: source.new_empty((codes.shape[0], rest[-1].shape[0])))
def matmul_with_sinks(
    codes: torch.Tensor,
    scales: torch.Tensor,
    source: torch.Tensor,
    norm_weight: torch.Tensor | None,
    epsilon: float,
    rotation: torch.Tensor | None,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
) -> torch.Tensor:
    """`codes` and `scales` are the first term of `source`, after its norm or its rotation.

    In a small or captured step every token gets a second row, of zeros unless it is a sink. The result is the same.
    """

    def multiply(rows: torch.Tensor, row_scales: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_quant_matmul(
            rows, weight, weight_scale, pertoken_scale=row_scales, output_dtype=source.dtype
        )

    tokens, is_sink = len(codes), find_sinks(codes)
    doubles_all = tokens <= _MOST_DOUBLED_TOKENS or torch.npu.is_current_stream_capturing()  # type: ignore[attr-defined]
    chosen = slice(None) if doubles_all else is_sink.nonzero()[:, 0]
    if isinstance(chosen, torch.Tensor) and not len(chosen):  # the operators refuse an empty tensor
        return multiply(codes, scales)

    exact = source[chosen]
    exact = exact if norm_weight is None else torch_npu.npu_rms_norm(exact, norm_weight, epsilon)[0]
    exact = exact if rotation is None else rotate(exact, rotation)
    remainder = (exact - codes[chosen] * scales[chosen, None]).to(source.dtype)
    second_codes, second_scales = torch_npu.npu_dynamic_quant(remainder, dst_type=torch.int8)
    products = multiply(torch.cat([codes, second_codes]), torch.cat([scales, second_scales * is_sink[chosen]]))
    out = products[:tokens]
    out[chosen] += products[tokens:]
    return out
