"""Saves a wrapper's predictor as a draft folder, and opens one."""

from pathlib import Path

import torch

from ..checkpoint import files
from ..checkpoint.draft import (
    DRAFT_HEAD,
    TARGET_SAMPLE,
    DraftInfo,
    DraftManifest,
    draft_config,
    open_draft,
    target_sample,
)
from ..checkpoint.reader import Checkpoint
from ..checkpoint.stored import StoredModule
from ..checkpoint.stream import quantize_entries
from ..checkpoint.writer import write_json, write_weights
from ..reference.loader import load_model
from .module import MtpWrapper


def write_draft(folder: Path, wrapper: MtpWrapper, target: Checkpoint, int8: bool = True) -> None:
    info = DraftInfo(
        target_model_type=target.config["model_type"],
        num_mtp_layers=wrapper.predictor.num_mtp_layers,
        hc_mult=wrapper.predictor.hc_mult,
        int8=int8,
        vocabulary=None if wrapper.vocabulary is None else wrapper.vocabulary.tolist(),
    )
    config = draft_config(target.config, info)
    tensors = {f"model.{name}": tensor.cpu() for name, tensor in wrapper.predictor.state_dict().items()}
    if wrapper.draft_head is not None:
        tensors[f"{DRAFT_HEAD}.weight"] = wrapper.draft_head.cpu()
    tensors[TARGET_SAMPLE] = target_sample(target)
    write_weights(folder, quantize_entries(DraftManifest.read(config, str(folder)).manifest, tensors.items()))
    write_json(folder / files.CONFIG, config)


def load_draft(model: files.PathLike, draft: files.PathLike) -> MtpWrapper:
    """`model` in transformers, with the head that `vllm-nano draft train` wrote to `draft`."""
    manifest, entries = open_draft(files.locate(draft), Checkpoint(model))
    info, tensors = manifest.info, {}
    for name, value in entries.items():
        if isinstance(value, StoredModule):
            tensors[f"{name}.weight"] = value.rows().dequantize()
            tensors |= {} if value.bias is None else {f"{name}.bias": value.bias}
        else:
            tensors[name] = value
    wrapper = MtpWrapper(load_model(model), info.num_mtp_layers, info.hc_mult, info.vocabulary)
    if info.vocabulary:
        wrapper.draft_head = tensors.pop(f"{DRAFT_HEAD}.weight").to(torch.float32)
    wrapper.predictor.load_state_dict({name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    return wrapper.eval()
