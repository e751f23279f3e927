"""Some of vLLM's models hold plain torch modules, which take no quantization. These become vLLM's own kind first."""

from typing import Any

from torch import nn
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .placement import Placement


def replace_tower_linears(model: nn.Module, placement: Placement, config: Any) -> None:
    """A tower that vLLM takes from transformers has these. `config` is the quantization config."""
    for path, module in list(model.named_modules()):
        if type(module) is nn.Linear and placement.is_int8_tower_linear(path, module.in_features, config):
            sizes = module.in_features, module.out_features
            settings = {"bias": module.bias is not None, "params_dtype": module.weight.dtype, "return_bias": False}
            model.set_submodule(path, ReplicatedLinear(*sizes, quant_config=config, prefix=path, **settings))


def replace_embedding(model: nn.Module, placement: Placement) -> None:
    """As Whisper's decoder has. A head that shares its weight goes on sharing it."""
    served = placement.plan.served
    matrix = served.architecture.matrices[served.architecture.embedding]
    for path, module in list(model.named_modules()) if served.architecture.embedding in served.modules else ():
        if type(module) is nn.Embedding and module.weight.shape == matrix.float_shape:
            table = VocabParallelEmbedding(*matrix.float_shape, params_dtype=module.weight.dtype, prefix=path)
            for other in model.modules():
                if isinstance(other, VocabParallelEmbedding) and other.weight is module.weight:
                    other.weight = table.weight
            model.set_submodule(path, table)
