"""What every model gains under nano_int8: strict loading, a tied int8 head and a log of its kernels."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from ... import __version__
from ...checkpoint.architecture import HEAD
from ...checkpoint.manifest import REMAKE
from ...checkpoint.schema import PACKED_BITS
from ...checkpoint.stored import Entry, StoredModule
from ...checkpoint.stream import assemble, quantize_entries, settle_head
from ...errors import CheckpointError, OptionError
from .. import compat
from ..config import NanoConfig
from ..drafting import repair_sampler
from ..fusion import describe_fusion
from ..methods import NanoLinearMethod, NanoMixedLinearMethod, fused_parts, parameters_of

if TYPE_CHECKING:
    from vllm.model_executor.models.llama import LlamaForCausalLM as _StockModel
else:
    _StockModel = object


class NanoModelMixin(_StockModel):
    """Goes before one of vLLM's language models in a subclass's bases."""

    inner_model: ClassVar[type | None] = None  # a subclass to build in place of the stock class of `self.model`
    builds_float_tables: ClassVar[type | None] = None  # its module gives the embedding or head no quant config

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        nano: NanoConfig = vllm_config.quant_config
        if nano.served.info.smoothed and vllm_config.lora_config:
            raise OptionError(
                f"{nano.model_name} is smoothed, so adapters trained on its source model would be silently wrong. "
                "Merge the adapter before quantizing, or quantize without --activations."
            )
        if vllm_config.speculative_config:
            repair_sampler()
        # Nano configs may call a tied head untied, and vLLM unties one that is stored a second time.
        for config in (vllm_config.model_config.hf_config, vllm_config.model_config.hf_text_config):
            config.tie_word_embeddings = nano.served.tied
        with ExitStack() as stack:
            if self.inner_model:
                stack.enter_context(compat.standing_in(self.inner_model.__bases__[0], self.inner_model))
            for table in (VocabParallelEmbedding, ParallelLMHead) if self.builds_float_tables else ():
                stack.enter_context(
                    compat.standing_in(table, partial(table, quant_config=nano), self.builds_float_tables)
                )
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._nano, self._engine_config = nano, vllm_config
        if nano.served.tied and isinstance(self._text.lm_head, VocabParallelEmbedding):
            self._text.lm_head = self._text.model.embed_tokens  # 0.23's Llama would share the weight but not the scales
        methods = {
            name: module.quant_method
            for name, module in self.named_modules()
            if isinstance(getattr(module, "quant_method", None), NanoLinearMethod)
        }
        mixed = (name for name, method in methods.items() if isinstance(method, NanoMixedLinearMethod))
        self._mixed_parts = {part for name in mixed for part in fused_parts(nano, name)}
        fusion = describe_fusion(self)
        self._methods = list(methods.values())
        _log_choices(nano, self._methods, fusion)
        # Everything that shapes the graph and that vLLM cannot see.
        kernels = [(name, method.kernel.name, method.kernel.config) for name, method in methods.items()]
        factors = repr((__version__, nano.options, nano.served.modules, kernels, fusion))
        compat.add_to_compile_key(vllm_config, hashlib.sha256(factors.encode()).hexdigest())

    @property
    def _text(self) -> Any:
        """The module that has `model` and `lm_head`."""
        return getattr(self, "language_model", self)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        nano = self._nano
        if any(method.prepared for method in self._methods):
            raise OptionError("nano_int8 repacks its weights once, and cannot load them again. Restart the engine.")
        entries = settle_head(nano.stored, assemble(nano.stored, weights, nano.model_name), not nano.served.tied)
        # Whole matrices are rounded before vLLM shards them, so the result is the offline checkpoint's.
        entries = quantize_entries(nano.served, entries)
        head: list[Entry] = []
        loaded = super().load_weights(self._as_parameters(entries, head))
        if head and isinstance(self._text.lm_head, VocabParallelEmbedding):
            self._load_untied_head(head[0][1])
        # The ledger does not know the carried tensors, and vLLM checks for gaps only in float models.
        for name, _ in self.named_parameters():
            if name not in loaded and (name.startswith("visual.") or ".mlp.gate." in name or ".experts." in name):
                raise CheckpointError(f"{nano.model_name}: no tensor was found for {name}. {REMAKE}")
        return loaded

    def _as_parameters(self, entries: Iterable[Entry], head: list[Entry]) -> Iterator[tuple[str, torch.Tensor]]:
        """Entries under the names of our parameters. A head that should have been tied goes to `head`."""
        for name, value in entries:
            module = name.removesuffix(".weight")
            if module == HEAD and self._nano.served.tied:
                head.append((name, value))
            elif isinstance(value, StoredModule):
                yield from ((f"{module}.{part}", tensor) for part, tensor in parameters_of(value).items())
            else:
                yield f"{module}.float_weight" if module in self._mixed_parts else name, value

    def _load_untied_head(self, value: torch.Tensor | StoredModule) -> None:
        table = self._text.lm_head
        with set_current_vllm_config(self._engine_config), table.weight.device:
            head = ParallelLMHead(table.num_embeddings, table.embedding_dim, quant_config=self._nano, prefix=HEAD)
        for part, tensor in (parameters_of(value) if isinstance(value, StoredModule) else {"weight": value}).items():
            parameter = getattr(head, part)
            parameter.weight_loader(parameter, tensor)
        self._text.lm_head = head


def _log_choices(nano: NanoConfig, methods: list[NanoLinearMethod], fusion: str) -> None:
    counts = Counter((method.kernel.name, method.kernel.config.activations, method.why) for method in methods)
    for (kernel, activations, why), count in counts.items():
        compat.logger.info(
            "nano_int8: %d layers use kernel %s with %s activations (%s)", count, kernel, activations, why
        )
    compat.logger.info("nano_int8: %s", fusion)
    is_narrow = any(getattr(spec, "bits", None) in PACKED_BITS for spec in nano.served.modules.values())
    if is_narrow and not all(method.kernel.keeps_narrow_rows for method in methods):
        compat.logger.info("nano_int8: packed rows are widened to int8 here; only the CPU kernels keep them packed")
    if kinds := sorted({name.rpartition(".")[2] for name in nano.served.architecture.carried}):
        compat.logger.info("nano_int8: these modules stay float, where the model has them: %s", ", ".join(kinds))
