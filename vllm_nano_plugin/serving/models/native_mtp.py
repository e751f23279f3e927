"""What the MTP head that ships inside a Qwen3.5 or Qwen3-Next checkpoint needs under nano_int8."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from vllm.config import VllmConfig

from ...errors import CheckpointError
from ..drafting import Drafter

if TYPE_CHECKING:
    from vllm.model_executor.models.qwen3_next_mtp import Qwen3NextMTP as _StockModel
else:
    _StockModel = object


class NativeMtpMixin(Drafter, _StockModel):
    """Loads only the head's own float tensors. The int8 embedding and output head come from the target."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._model_name = vllm_config.model_config.model
        self.join_target(vllm_config)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        loaded = super().load_weights((name, tensor) for name, tensor in weights if name.startswith("mtp."))
        for name, _ in self.named_parameters():
            if name not in loaded and not name.startswith(("lm_head.", "model.embed_tokens.")):
                raise CheckpointError(
                    f"{self._model_name}: its MTP head lacks {name.replace('model.', 'mtp.', 1)}. transformers drops "
                    "that head when it saves a model: quantize the original files, or serve without drafting."
                )
        return loaded
