"""The tensors that a model's config implies. Checkpoints are checked against this, never against themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from ..errors import CheckpointError
from .validation import parse

MAX_LAYERS = 1024
MAX_DIMENSION = 1 << 22

Size = Annotated[int, Field(strict=True, gt=0, le=MAX_DIMENSION)]
Role = Literal["embedding", "head", "attention", "mlp"]

HEAD = "lm_head"
MODEL_TYPES = ("llama", "qwen2", "qwen3")

# The linears of a decoder layer that read the same input.
Group = tuple[str, ...]
ATTENTION_IN = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION_OUT = ("self_attn.o_proj",)
MLP_IN = ("mlp.gate_proj", "mlp.up_proj")
MLP_OUT = ("mlp.down_proj",)
GROUPS = (ATTENTION_IN, ATTENTION_OUT, MLP_IN, MLP_OUT)


@dataclass(frozen=True)
class Matrix:
    """A module that can be quantized."""

    role: Role
    rows: int
    columns: int
    has_bias: bool = False
    layer: int | None = None


@dataclass
class Architecture:
    model_type: str
    layers: int
    ties_head: bool
    embedding: str = "model.embed_tokens"
    matrices: dict[str, Matrix] = field(default_factory=dict)
    other_tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def layer_prefix(self, layer: int) -> str:
        return f"{self.embedding.rpartition('.')[0]}.layers.{layer}."

    def fused_groups(self) -> Iterator[list[str]]:
        """The full names of each set of linears that read one input, which vLLM multiplies together."""
        for prefix in map(self.layer_prefix, range(self.layers)):
            yield from ([prefix + name for name in group] for group in GROUPS if prefix + group[0] in self.matrices)


class _Sizes(BaseModel):
    model_config = ConfigDict(defer_build=True)

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Field(strict=True, gt=0, le=MAX_LAYERS)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False


def read_architecture(config: Mapping[str, Any], where: str) -> Architecture:
    model_type = config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise CheckpointError(
            f"{where}: model_type {model_type!r} is not supported. "
            f"Use a model of one of these types: {', '.join(MODEL_TYPES)}."
        )
    sizes = parse(_Sizes, config, where, "Restore the model's own config.json.")
    architecture = Architecture(model_type, sizes.num_hidden_layers, sizes.tie_word_embeddings)
    architecture.matrices[architecture.embedding] = Matrix("embedding", sizes.vocab_size, sizes.hidden_size)
    for layer in range(sizes.num_hidden_layers):
        _add_layer(architecture, sizes, layer)
    architecture.other_tensors["model.norm.weight"] = (sizes.hidden_size,)
    architecture.matrices[HEAD] = Matrix("head", sizes.vocab_size, sizes.hidden_size)
    return architecture


def _add_layer(architecture: Architecture, sizes: _Sizes, layer: int) -> None:
    family, hidden, inner = architecture.model_type, sizes.hidden_size, sizes.intermediate_size
    head_dim = sizes.head_dim or (128 if family == "qwen3" else hidden // sizes.num_attention_heads)
    queries = sizes.num_attention_heads * head_dim
    keys = (sizes.num_key_value_heads or sizes.num_attention_heads) * head_dim
    qkv_bias = family == "qwen2" or sizes.attention_bias
    mlp_bias = family == "llama" and sizes.mlp_bias
    matrices = {
        "self_attn.q_proj": Matrix("attention", queries, hidden, qkv_bias, layer),
        "self_attn.k_proj": Matrix("attention", keys, hidden, qkv_bias, layer),
        "self_attn.v_proj": Matrix("attention", keys, hidden, qkv_bias, layer),
        "self_attn.o_proj": Matrix("attention", hidden, queries, family != "qwen2" and qkv_bias, layer),
        "mlp.gate_proj": Matrix("mlp", inner, hidden, mlp_bias, layer),
        "mlp.up_proj": Matrix("mlp", inner, hidden, mlp_bias, layer),
        "mlp.down_proj": Matrix("mlp", hidden, inner, mlp_bias, layer),
    }
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    if family == "qwen3":
        norms |= {"self_attn.q_norm": head_dim, "self_attn.k_norm": head_dim}
    prefix = architecture.layer_prefix(layer)
    architecture.matrices |= {prefix + name: matrix for name, matrix in matrices.items()}
    architecture.other_tensors |= {f"{prefix}{name}.weight": (size,) for name, size in norms.items()}
