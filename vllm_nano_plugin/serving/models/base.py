"""What every model gains under nano_int8: strict loading, a tied int8 head and a log of its kernels."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ... import __version__
from ...checkpoint.architecture import HEAD
from ...checkpoint.schema import PACKED_BITS
from ...checkpoint.stored import Entry, StoredModule
from ...checkpoint.stream import assemble, drop_repeated_head, quantize_entries
from ...errors import OptionError
from .. import compat
from ..config import NanoConfig
from ..fusion import describe_fusion
from ..methods import NanoLinearMethod, NanoMixedLinearMethod, fused_parts

if TYPE_CHECKING:
    from vllm.model_executor.models.llama import LlamaForCausalLM as _StockModel
else:
    _StockModel = object


class NanoModelMixin(_StockModel):
    """Goes before one of vLLM's causal language models in a subclass's bases."""

    lm_head: Any
    inner_model: ClassVar[type]  # a subclass of the stock class of `self.model`

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        nano: NanoConfig = vllm_config.quant_config
        # Nano configs may call a tied head untied, and vLLM unties one that is stored a second time.
        vllm_config.model_config.hf_config.tie_word_embeddings = nano.served.tied
        if nano.served.info.smoothed and vllm_config.lora_config:
            raise OptionError(
                f"{nano.model_name} is smoothed, so adapters trained on its source model would be silently wrong. "
                "Merge the adapter before quantizing, or quantize without --activations."
            )
        with compat.standing_in(self.inner_model.__bases__[0], self.inner_model):
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._nano, self._engine_config = nano, vllm_config
        if nano.served.tied and isinstance(self.lm_head, VocabParallelEmbedding):
            self.lm_head = self.model.embed_tokens  # 0.23's Llama would share the weight but not the scales
        methods = {
            name: module.quant_method
            for name, module in self.named_modules()
            if isinstance(getattr(module, "quant_method", None), NanoLinearMethod)
        }
        self._mixed_parts = {
            part
            for name, method in methods.items()
            if isinstance(method, NanoMixedLinearMethod)
            for part in fused_parts(nano, name)
        }
        _log_kernels(methods.values())
        is_narrow = any(getattr(spec, "bits", None) in PACKED_BITS for spec in nano.served.modules.values())
        if is_narrow and not all(method.kernel.keeps_narrow_rows for method in methods.values()):
            compat.logger.info("nano_int8: packed rows are widened to int8 here; only the CPU kernels keep them packed")
        fusion = describe_fusion(self)
        compat.logger.info("nano_int8: %s", fusion)
        # Everything that shapes the graph and that vLLM cannot see.
        kernels = [(name, method.kernel.name, method.kernel.config) for name, method in methods.items()]
        factors = repr((__version__, nano.options, nano.served.modules, kernels, fusion))
        compat.add_to_compile_key(vllm_config, hashlib.sha256(factors.encode()).hexdigest())

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        nano = self._nano
        entries = drop_repeated_head(nano.stored, assemble(nano.stored, weights, nano.model_name))
        # Whole matrices are rounded before vLLM shards them, so the result is the offline checkpoint's.
        entries = quantize_entries(nano.served, entries)
        head: list[Entry] = []
        loaded = super().load_weights(self._as_parameters(entries, head))
        if head and isinstance(self.lm_head, VocabParallelEmbedding):
            self._load_untied_head(head[0][1])
        return loaded

    def _as_parameters(self, entries: Iterable[Entry], head: list[Entry]) -> Iterator[tuple[str, torch.Tensor]]:
        """Entries under the names of our parameters. A head that should have been tied goes to `head`."""
        for name, value in entries:
            module = name.removesuffix(".weight")
            if module == HEAD and self._nano.served.tied:
                head.append((name, value))
            elif isinstance(value, StoredModule):
                yield from ((f"{module}.{part}", tensor) for part, tensor in _parameters(value).items())
            else:
                yield f"{module}.float_weight" if module in self._mixed_parts else name, value

    def _load_untied_head(self, value: torch.Tensor | StoredModule) -> None:
        table: Any = self.lm_head
        with set_current_vllm_config(self._engine_config), table.weight.device:
            self.lm_head = ParallelLMHead(
                table.num_embeddings, table.embedding_dim, quant_config=self._nano, prefix=HEAD
            )
        for part, tensor in (_parameters(value) if isinstance(value, StoredModule) else {"weight": value}).items():
            parameter = getattr(self.lm_head, part)
            parameter.weight_loader(parameter, tensor)


def _parameters(module: StoredModule) -> dict[str, torch.Tensor]:
    q, scale = module.rows()
    # Scales widen to float32: bfloat16 would move them by up to 0.4%.
    return {"weight": q, "weight_scale": scale.float()[:, None]} | (
        {} if module.bias is None else {"bias": module.bias}
    )


def _log_kernels(methods: Iterable[NanoLinearMethod]) -> None:
    counts = Counter((method.kernel.name, method.kernel.config.activations, method.why) for method in methods)
    for (kernel, activations, why), count in counts.items():
        compat.logger.info(
            "nano_int8: %d layers use kernel %s with %s activations (%s)", count, kernel, activations, why
        )
