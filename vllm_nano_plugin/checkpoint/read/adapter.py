"""A LoRA adapter as PEFT saves it, merged into a float model's tensors as they are read."""

import re
from collections import defaultdict
from functools import partial
from re import Pattern
from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field

from ...errors import CheckpointError
from ..format.manifest import Manifest
from ..io import files
from ..io.tensor_files import Header, Index, TensorFiles
from ..io.validation import parse

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_USE_PEFT = "Merge it with PEFT's `merge_and_unload`, save the result, and quantize that."
_OTHER_BASE = "Give the model that the adapter was trained on."


class _Settings(BaseModel):
    """Any other value of the last four would make the sum of the factors another model than PEFT's."""

    model_config = ConfigDict(defer_build=True)

    peft_type: Literal["LORA"]
    lora_alpha: float = Field(default=8, allow_inf_nan=False)
    alpha_pattern: dict[Pattern[str], float] = Field(default_factory=dict)
    use_rslora: bool = False
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True
    layer_replication: None = None
    alora_invocation_tokens: None = None
    use_qalora: Literal[False] = False


class Adapter:
    def __init__(self, adapter: files.PathLike) -> None:
        """A folder or a hub name."""
        folder = files.locate(adapter, patterns=[*files.SETTINGS_FILES, *_WEIGHTS])
        weights = [folder / name for name in _WEIGHTS if (folder / name).is_file()]
        self.config_path = folder / files.ADAPTER_CONFIG
        if not (weights and self.config_path.is_file()):
            raise CheckpointError(f"{adapter}: give a folder that has {files.ADAPTER_CONFIG} and {_WEIGHTS[0]}.")
        self.path = weights[0]
        self._settings = parse(_Settings, files.read_json(self.config_path), str(self.config_path), _USE_PEFT)
        self._tensors = TensorFiles([self.path])
        if not self._tensors.headers:
            raise CheckpointError(f"{self.path} holds no tensor. Save the adapter again.")

    def merge_into(self, manifest: Manifest, tensors: TensorFiles) -> None:
        """A tied head gets a tensor of its own, since an adapter changes it and the embedding apart."""
        architecture, headers = manifest.architecture, tensors.headers
        if manifest.tied:
            headers.setdefault(f"{architecture.lm_head}.weight", headers[f"{architecture.embedding}.weight"])
        known = {architecture.rename(name): name for name in headers} | {name: name for name in headers}

        def find(ours: str) -> str:
            if name := known.get(architecture.canonical(ours)) or known.get(architecture.rename(ours)):
                return name
            raise CheckpointError(f"{self.path}: the model has no {ours:.200}. {_OTHER_BASE} If it is: {_USE_PEFT}")

        factors: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for stored, header in self._tensors.headers.items():
            ours = stored.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if found := _FACTOR.fullmatch(ours):
                factors[found["module"]][found["part"]] = header.read(None).float()
            else:  # a whole tensor that was trained, or saved beside its factors
                name = find(ours)
                self._require_shape(ours, header.shape, headers[name].shape)
                headers[name] = headers[name]._replace(dtype=header.dtype, read=header.read)
        for module, parts in factors.items():
            name = find(f"{module}.weight")
            matrix = architecture.matrices.get(name.removesuffix(".weight"))
            headers[name] = self._merged(headers[name], module, parts, bool(matrix and matrix.transposed))

    def _merged(self, base: Header, module: str, parts: dict[str, torch.Tensor], is_transposed: bool) -> Header:
        is_embedding = "embedding_A" in parts
        down, up = (parts.get("embedding_" * is_embedding + letter) for letter in "AB")
        is_transposed, magnitude = is_transposed or is_embedding, parts.get("magnitude_vector")
        are_matrices = down is not None and up is not None and down.ndim == up.ndim == 2 and len(down) == up.shape[1]
        if down is None or up is None or not are_matrices or (is_transposed and magnitude is not None):
            raise CheckpointError(f"{self.path}: {module:.200} is not a plain pair of LoRA matrices. {_USE_PEFT}")
        up = up * self._scaling(module, rank=len(down))
        left, right = (down.T, up.T) if is_transposed else (up, down)
        self._require_shape(module, (len(left), right.shape[1]), base.shape)
        if magnitude is not None:
            self._require_shape(f"{module}'s magnitude", tuple(magnitude.shape), base.shape[:1])
        return base._replace(read=partial(_read_merged, base, left, right, magnitude))

    def _scaling(self, module: str, rank: int) -> float:
        patterns = self._settings.alpha_pattern.items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
        return next(alphas, self._settings.lora_alpha) / (rank**0.5 if self._settings.use_rslora else rank)

    def _require_shape(self, name: str, ours: tuple[int, ...], models: tuple[int, ...]) -> None:
        if ours != models:
            raise CheckpointError(
                f"{self.path}: {name:.200} is {list(ours)}, but the model's is {list(models)}. {_OTHER_BASE}"
            )


def _read_merged(
    base: Header, left: torch.Tensor, right: torch.Tensor, magnitude: torch.Tensor | None, index: Index
) -> torch.Tensor:
    rows = ... if index is None else index
    weight = base.read(index).float() + left[rows] @ right
    if magnitude is not None:  # DoRA trains each row's length apart from its direction
        weight *= magnitude[rows][..., None] / weight.norm(dim=-1, keepdim=True)
    return weight.to(base.dtype)
