"""The quantization config: decides, before any weight is read, what each of vLLM's layers will hold."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ..checkpoint import files
from ..checkpoint.manifest import Manifest, read_manifest
from ..checkpoint.policy import plan
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import LEGACY_ARCHITECTURE, QUANT_METHOD
from ..errors import CheckpointError
from . import compat
from .options import Options, read_options

# The subclass, in models/, that stands in for each architecture when it is served as nano_int8.
MODEL_CLASSES = {
    "LlamaForCausalLM": ("llama", "CustomLlamaForCausalLM"),
    "Qwen2ForCausalLM": ("qwen2", "CustomQwen2ForCausalLM"),
    "Qwen3ForCausalLM": ("qwen3", "CustomQwen3ForCausalLM"),
    LEGACY_ARCHITECTURE: ("qwen2", "CustomQwen2ForCausalLM"),
}


class NanoConfig(QuantizationConfig):
    # Set by `maybe_update_config`, because `from_config` is shown too little of config.json.
    model_name: str
    options: Options
    stored: Manifest  # what the files hold
    served: Manifest  # what the model holds: more modules than `stored` when it is quantized as it loads

    # vllm-ascend reads these from every quantization config.
    quant_description: ClassVar[dict[str, str]] = {}
    enable_fa_quant = enable_c8_quant = False

    def get_name(self) -> str:
        return QUANT_METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # each kernel has its own minimum, and the portable one has none

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NanoConfig":
        return cls()

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        compat.warn_if_untested()
        self.model_name = model_name
        self.options = read_options(hf_config)
        self.stored = read_manifest(hf_config.to_dict(), f"{model_name}/{files.CONFIG}")
        self.served = self.stored if self.stored.modules else plan(self.stored)
        _check_local_files(Path(model_name))
        hf_config.architectures = [_model_class(model_name, hf_config.architectures or [])]

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from .methods import method_for  # imports vLLM's layers, which registering must not

        return method_for(self, layer, prefix)


def _check_local_files(folder: Path) -> None:
    """Fail before any worker starts. Weights from elsewhere get the same checks as they load."""
    if (folder / files.CONFIG).is_file() and any((folder / name).is_file() for name in (files.WEIGHTS, files.INDEX)):
        Checkpoint(folder)


def _model_class(model_name: str, architectures: list[str]) -> str:
    for stock, (_, ours) in MODEL_CLASSES.items():
        if stock in architectures or ours in architectures:
            return ours
    raise CheckpointError(
        f"{model_name}/{files.CONFIG}: architectures is {architectures}, which {QUANT_METHOD} does not serve. "
        f"Use one of: {', '.join(MODEL_CLASSES)}."
    )
