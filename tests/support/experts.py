"""Tiny mixtures of experts, and what they should become, worked out without the package's code."""

import torch

from .models import Folder, round_rows
from .tiny import saved_type

# One for each layout: w1/w3/w2; stacked under Granite's names; gate/up/down; transposed; without a gate;
# interleaved, with biases.
LAYOUTS = ["mixtral", "granitemoe", "qwen3_moe", "llama4_text", "nemotron_h", "gpt_oss"]
_SPECIAL = {
    "nemotron_h": {"layers_block_type": ["attention", "moe"]},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
}


def saved_mixture(family, path, **options):
    return saved_type(family, path, loud_experts=True, **_SPECIAL.get(family, {}) | options)


def round_experts(model):
    """Gives the experts the values that int8 rows stand for."""
    stacks = [stack for name, stack in model.named_parameters() if stack.ndim == 3 and "conv" not in name]
    assert stacks
    is_transposed = model.config.get_text_config().model_type in ("llama4_text", "gpt_oss")
    for stack in stacks:
        for matrix in stack.mT if is_transposed else stack:
            q, scale = round_rows(matrix)
            matrix.copy_(q * scale.float()[:, None])
    return model


def is_projection(name, weight):
    return ".layers." in name and weight.ndim >= 2 and "_proj" in name


def as_fp8(folder, block=None, is_chosen=is_projection):
    """The folder with its decoder's matrices as FP8, by block or by row, and the bfloat16 folder that it stands for."""
    fp8, plain = dict(folder.tensors), dict(folder.tensors)
    for name, weight in folder.tensors.items():
        if not is_chosen(name, weight):
            continue
        rows, columns = weight.shape[-2:]
        height, width = block or (1, columns)
        scale = torch.empty(*weight.shape[:-2], -(-rows // height), -(-columns // width))
        fp8[name], plain[name] = (
            torch.empty_like(weight, dtype=torch.float8_e4m3fn),
            torch.empty_like(weight).bfloat16(),
        )
        for i in range(scale.shape[-2]):
            for j in range(scale.shape[-1]):
                tile = ..., slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
                step = weight[tile].float().abs().amax((-2, -1), keepdim=True) / 448
                codes = (weight[tile] / step).to(torch.float8_e4m3fn)
                fp8[name][tile], plain[name][tile], scale[..., i, j] = codes, codes.float() * step, step[..., 0, 0]
        fp8[name + ("_scale_inv" if block else "_scale")] = scale
    by_row = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    groups = {"group_0": {"targets": ["Linear"], "weights": by_row}}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    if block:
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return Folder(folder.config | {"quantization_config": settings}, fp8), Folder(folder.config, plain)


def with_extra_layer_head(folder):
    """DeepSeek's and GLM's MTP head: a copy of the last layer, under the next number."""
    layers, width = folder.config["num_hidden_layers"], folder.config["hidden_size"]
    last, prefix = f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    head = {name.removeprefix(last): tensor for name, tensor in folder.tensors.items() if name.startswith(last)}
    head |= {f"{name}.weight": torch.ones(width) for name in ("enorm", "hnorm", "shared_head.norm")}
    head |= {"eh_proj.weight": torch.eye(width, 2 * width), "shared_head.head.weight": folder.tensors["lm_head.weight"]}
    head["embed_tokens.weight"] = folder.tensors["model.embed_tokens.weight"]
    tensors = folder.tensors | {prefix + name: tensor for name, tensor in head.items()}
    return Folder(folder.config | {"num_nextn_predict_layers": 1}, tensors)
