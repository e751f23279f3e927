"""The quantization config: decides, before any weight is read, what each of vLLM's layers will hold."""

from pathlib import Path
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ..checkpoint import files
from ..checkpoint.manifest import Manifest, read_manifest
from ..checkpoint.policy import FP8_CAPABILITY, Selection, with_int8
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import LEGACY_ARCHITECTURE, QUANT_METHOD
from ..errors import CheckpointError, OptionError
from . import compat
from .options import Options, read_options

# For each architecture, its module: in vLLM's models/, and in ours, which has `Custom` + its name.
MODEL_MODULES = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3NextForCausalLM": "qwen3_next",
    "Qwen3VLForConditionalGeneration": "qwen3_vl",
    "Qwen3_5ForCausalLM": "qwen3_5",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    LEGACY_ARCHITECTURE: "qwen2",
}


class NanoConfig(QuantizationConfig):
    # Set by `maybe_update_config`, because `from_config` is shown too little of config.json.
    model_name: str
    options: Options
    stored: Manifest  # what the files hold
    served: Manifest  # what the model holds: more modules than `stored` when it is quantized as it loads
    fp8_modules: frozenset[str] = frozenset()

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
        self.served = self.stored = read_manifest(hf_config.to_dict(), f"{model_name}/{files.CONFIG}")
        if self.stored.modules:
            self._refuse_load_time_options()
        else:
            self._plan()
        _check_local_files(Path(model_name))
        hf_config.architectures = [_model_class(model_name, hf_config.architectures or [])]

    def _refuse_load_time_options(self) -> None:
        for name in ("mode", "policy", "include", "exclude"):
            if getattr(self.options, name) != Options.model_fields[name].default:
                raise OptionError(
                    f"nano: {name} is for a float model, and {self.model_name} is already quantized. "
                    "Leave the option out, or serve the float model."
                )

    def _plan(self) -> None:
        options, architecture = self.options, self.stored.architecture
        selection = Selection(options.policy, options.include, options.exclude)
        chosen = selection.choose(architecture.matrices, architecture.layers)
        if options.mode == "exact":
            return
        if options.mode == "fp8":
            _require_fp8()
            # vLLM's fp8 has no embedding or head, so those get int8 rows.
            self.fp8_modules = frozenset(name for name in chosen if architecture.matrices[name].role == "linear")
        self.served = with_int8(self.stored, chosen - self.fp8_modules)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str, **_: Any) -> Any:
        """vllm-ascend passes more arguments for experts."""
        from .methods import method_for  # imports vLLM's layers, which registering must not

        return method_for(self, layer, prefix)


def _require_fp8() -> None:
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() and current_platform.has_device_capability(FP8_CAPABILITY)):
        raise OptionError(
            "nano: mode: fp8 needs a CUDA device of compute capability {}.{} or later. Use int8.".format(
                *FP8_CAPABILITY
            )
        )


def _check_local_files(folder: Path) -> None:
    """Fail before any worker starts. Weights from elsewhere get the same checks as they load."""
    if (folder / files.CONFIG).is_file() and any((folder / name).is_file() for name in (files.WEIGHTS, files.INDEX)):
        Checkpoint(folder)


def _model_class(model_name: str, architectures: list[str]) -> str:
    for stock, module in MODEL_MODULES.items():
        if stock in architectures or f"Custom{stock}" in architectures:
            compat.require_module(f"model_executor.models.{module}", stock)
            return f"Custom{stock}"
    raise CheckpointError(
        f"{model_name}/{files.CONFIG}: architectures is {architectures}, which {QUANT_METHOD} does not serve. "
        f"Use one of: {', '.join(MODEL_MODULES)}."
    )
