"""Damage that every loader must refuse: what is done to a checkpoint, and what the message must name."""

import torch

from .models import EVERY_KIND, encode, tiny_model

INT8 = "model.layers.0.self_attn.k_proj"
MIXED = "model.layers.0.self_attn.q_proj"
FLOAT = "model.layers.1.self_attn.k_proj"


def _drop(*names):
    return lambda folder: [folder.tensors.pop(name) for name in names]


def _change(name, change):
    return lambda folder: folder.tensors.update({name: change(folder.tensors.get(name))})


def _first(value):
    return lambda tensor: tensor.index_fill(0, torch.tensor([0]), value)


def _entry(module, **fields):
    return lambda folder: folder.config["nanollm_modules"].setdefault(module, {}).update(fields)


def _repeat_index(folder):
    folder.tensors[f"{MIXED}.deg_idx"][0] = folder.tensors[f"{MIXED}.prot_idx"][0]


FAULTS = {
    "scale missing": (_drop(f"{INT8}.scale"), f"{INT8}.scale.*missing"),
    "module missing": (_drop(f"{INT8}.q", f"{INT8}.scale", f"{INT8}.bias"), f"{INT8}.*missing"),
    "float part missing": (_drop(f"{FLOAT}.weight"), f"{FLOAT}.weight.*missing"),
    "norm missing": (_drop("model.norm.weight"), "model.norm.weight.*missing"),
    "degraded rows missing": (_drop(f"{MIXED}.deg_q_packed"), f"{MIXED}.deg_q_packed.*missing"),
    "weight beside q": (
        _change(f"{INT8}.weight", lambda _: torch.zeros(32, 64)),
        f"{INT8}.weight.*unexpected",
    ),
    "norm bias": (_change("model.norm.bias", lambda _: torch.zeros(64)), "model.norm.bias.*unexpected"),
    "head without scale": (
        _change("lm_head.q", lambda _: torch.zeros(1001, 64, dtype=torch.int8)),
        "lm_head.scale.*missing",
    ),
    "float q": (_change(f"{INT8}.q", torch.Tensor.half), f"{INT8}.q.*dtype"),
    "int32 index": (_change(f"{MIXED}.prot_idx", torch.Tensor.int), f"{MIXED}.prot_idx.*dtype"),
    "int8 float part": (_change(f"{FLOAT}.weight", torch.Tensor.char), f"{FLOAT}.weight.*dtype"),
    "transposed": (_change(f"{INT8}.q", torch.t), f"{INT8}.q.*shape"),
    "packed too narrow": (
        _change(f"{MIXED}.deg_q_packed", lambda t: t[:, 1:]),
        f"{MIXED}.deg_q_packed.*shape",
    ),
    "both degraded forms": (
        _change(f"{MIXED}.deg_q", lambda _: torch.zeros(45, 64, dtype=torch.int8)),
        f"{MIXED}.*both",
    ),
    "NaN scale": (_change(f"{INT8}.scale", _first(torch.nan)), f"{INT8}.*scale is not finite"),
    "NaN norm": (_change("model.norm.weight", _first(torch.nan)), "model.norm.weight holds NaN"),
    "infinite float part": (_change(f"{FLOAT}.weight", _first(-torch.inf)), f"{FLOAT}.weight holds infinity"),
    "infinite bias": (_change(f"{MIXED}.bias", _first(torch.inf)), f"{MIXED}.*bias is not finite"),
    "index too large": (_change(f"{MIXED}.deg_idx", _first(64)), f"{MIXED}.*64, out of range"),
    "index negative": (_change(f"{MIXED}.prot_idx", _first(-1)), f"{MIXED}.*-1, out of range"),
    "index twice": (_repeat_index, f"{MIXED}.*given twice"),
    "unknown kind": (_entry(INT8, kind="int3_linear"), f"{INT8}.*int3_linear"),
    "unknown key": (_entry(INT8, zero_point=3), f"{INT8}.*zero_point.*unknown"),
    "wrong size": (_entry(INT8, in_features=65), f"{INT8}.*size"),
    "fractional size": (_entry(INT8, in_features=64.5), f"{INT8}.*in_features"),
    "bias denied": (_entry(INT8, has_bias=False), f"{INT8}.*has_bias"),
    "packed without bits": (_entry(MIXED, bits=None), f"{MIXED}.*bits"),
    "wrong pad": (_entry(MIXED, pad=1), f"{MIXED}.*pad"),
    "scale without offset": (_entry(INT8, input_scale=0.1), f"{INT8}.*input_offset"),
    "zero input scale": (_entry(INT8, input_scale=0.0, input_offset=0), f"{INT8}.*input_scale"),
    "one input, two scales": (_entry(INT8, input_scale=0.1, input_offset=0), f"{INT8}.*one input"),
    "no such module": (
        _entry("model.layers.9.x", kind="int8_linear", in_features=1, out_features=1),
        "layers.9.x",
    ),
    "unsuitable kind": (
        _entry(FLOAT, kind="embedding", num_embeddings=32, embedding_dim=64),
        f"{FLOAT}.*suit",
    ),
    "newer format": (
        lambda folder: folder.config["quantization_config"].update(format_version=99, novelty=1),
        "format_version 99.*Upgrade",
    ),
    "no module list": (lambda folder: folder.config.pop("nanollm_modules"), "nanollm_modules"),
}


def damaged(fault):
    """The damaged checkpoint, and the pattern of its error."""
    folder = encode(tiny_model("qwen2"), EVERY_KIND)
    damage, message = FAULTS[fault]
    damage(folder)
    return folder, message
