"""Int8 Nano checkpoints for vLLM and vLLM-Ascend. The public names are listed in docs/api.md."""

import warnings
from importlib import import_module
from typing import Any

from wrapt import register_post_import_hook

from .errors import CheckpointError, NanoError, OptionError, OutputError, TextError

__version__ = "0.3.0"

# Resolved on first use: every vLLM process imports this package, and `--help` must not wait for torch.
_LAZY_NAMES = {
    "convert_checkpoint": "quantize.convert",
    "export_checkpoint": "export.job",
    "export_nunchaku": "export.qwen_image",
    "greedy_token_trace": "evaluate.metrics",
    "token_agreement": "evaluate.metrics",
    "inspect_checkpoint": "checkpoint.read.summary",
    "LookupProposer": "serving.spec_decode.v1.proposers",
    "load_model": "reference.loader",
    "load_draft": "draft_training.storage",
    "train_draft": "draft_training.train",
    "MtpWrapper": "draft_training.module",
    "MultiTokenPredictor": "draft_training.module",
    "MultiTokenPredictorLayer": "draft_training.module",
    "quantize_checkpoint": "quantize.job",
    "NanoEmbedding": "reference.modules",
    "NanoInt8Linear": "reference.modules",
    "NanoTiedLMHead": "reference.modules",
    "NanoTrueQuantLinear": "reference.modules",
}

__all__ = ["CheckpointError", "NanoError", "OptionError", "OutputError", "TextError", *_LAZY_NAMES]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY_NAMES[name]}", __name__), name)


def _register_with_transformers(_: object) -> None:
    try:
        import_module(".reference.hf_quantizer", __name__).register()
    except (ImportError, AttributeError) as error:  # this must not stop transformers from loading other models
        warnings.warn(f"from_pretrained cannot open Nano checkpoints in this transformers: {error}", stacklevel=1)


register_post_import_hook(_register_with_transformers, "transformers.quantizers.auto")
