"""The tensors that a model's config implies. Checkpoints are checked against this, never against themselves."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from ..errors import CheckpointError
from .validation import parse

MAX_LAYERS = 1024
MAX_DIMENSION = 1 << 22

Size = Annotated[int, Field(strict=True, gt=0, le=MAX_DIMENSION)]
Role = Literal["embedding", "head", "linear"]

HEAD = "lm_head"

# The linears of a decoder layer that read the same input.
Group = tuple[str, ...]
ATTENTION_IN = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION_OUT = ("self_attn.o_proj",)
MLP_IN = ("mlp.gate_proj", "mlp.up_proj")
MLP_OUT = ("mlp.down_proj",)
GROUPS: tuple[Group, ...] = (ATTENTION_IN, ATTENTION_OUT, MLP_IN, MLP_OUT)


class _Family(NamedTuple):
    head_dim: int | None = None  # the default of the family's config class
    has_qk_norm: bool = True
    is_hybrid: bool = False  # has gated-delta-net layers, and a gate in q_proj
    has_vision: bool = False


_FAMILIES = {
    "llama": _Family(has_qk_norm=False),
    "qwen2": _Family(has_qk_norm=False),
    "qwen3": _Family(128),
    "qwen3_moe": _Family(),
    "qwen3_vl": _Family(128, has_vision=True),
    "qwen3_next": _Family(256, is_hybrid=True),
    "qwen3_5_text": _Family(256, is_hybrid=True),
    "qwen3_5": _Family(256, is_hybrid=True, has_vision=True),
}
# These have the fused layer, and can be calibrated, exported and given a draft head.
DENSE_TYPES = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Matrix:
    """A module that can be quantized."""

    role: Role
    rows: int
    columns: int
    has_bias: bool = False


@dataclass
class Architecture:
    model_type: str
    layers: int
    ties_head: bool
    decoder: str = "model"
    matrices: dict[str, Matrix] = field(default_factory=dict)
    other_tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # Modules whose tensors are carried over as they are: experts, routers, a vision tower, a native draft head.
    carried: list[str] = field(default_factory=list)
    positions: int | None = field(default=None, compare=False)
    experts: int = 0  # in each sparse layer

    @property
    def embedding(self) -> str:
        return f"{self.decoder}.embed_tokens"

    def layer_prefix(self, layer: int) -> str:
        return f"{self.decoder}.layers.{layer}."

    def fused_groups(self) -> Iterator[list[str]]:
        """The full names of each set of linears that read one input, which vLLM multiplies together."""
        for prefix in map(self.layer_prefix, range(self.layers)):
            yield from ([prefix + name for name in group] for group in GROUPS if prefix + group[0] in self.matrices)

    def carrier_of(self, tensor: str) -> str | None:
        return next((module for module in self.carried if tensor.startswith(f"{module}.")), None)

    def require_dense(self, where: object, purpose: str) -> None:
        if self.model_type not in DENSE_TYPES:
            raise CheckpointError(
                f"{where}: {purpose} is not available for model_type {self.model_type}. "
                f"It needs one of: {', '.join(DENSE_TYPES)}."
            )


class _Sizes(BaseModel):
    model_config = ConfigDict(defer_build=True)

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, Field(strict=True, gt=0, le=MAX_LAYERS)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Annotated[int, Field(strict=True, ge=8)] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    layer_types: list[str] | None = None
    full_attention_interval: Size = 4
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: Size = 4

    num_experts: Size | None = Field(default=None, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    mlp_only_layers: list[int] | None = None
    decoder_sparse_step: Size = 1
    shared_expert_intermediate_size: Annotated[int, Field(ge=0, le=MAX_DIMENSION)] = 0


_Parts = tuple[dict[str, Matrix], dict[str, tuple[int, ...]]]


def read_architecture(config: Mapping[str, Any], where: str) -> Architecture:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise CheckpointError(
            f"{where}: model_type {model_type!r:.80} is not supported. "
            f"Use a model of one of these types: {', '.join(_FAMILIES)}."
        )
    family = _FAMILIES[model_type]
    sizes = parse(_Sizes, config.get("text_config") if family.has_vision else config, where, _RESTORE)
    ties_head = sizes.tie_word_embeddings or config.get("tie_word_embeddings") is True
    architecture = Architecture(model_type, sizes.num_hidden_layers, ties_head, positions=sizes.max_position_embeddings)
    if family.has_vision:
        architecture.decoder = "model.language_model"
        architecture.carried.append("model.visual")
    if family.is_hybrid:
        architecture.carried.append("mtp")
        if sizes.layer_types and len(sizes.layer_types) != sizes.num_hidden_layers:
            raise CheckpointError(f"{where}: layer_types does not have num_hidden_layers entries. {_RESTORE}")
    architecture.matrices[architecture.embedding] = Matrix("embedding", sizes.vocab_size, sizes.hidden_size)
    for layer in range(sizes.num_hidden_layers):
        _add_layer(architecture, sizes, layer)
    if any(max(matrix.rows, 2 * matrix.columns) > MAX_DIMENSION for matrix in architecture.matrices.values()):
        raise CheckpointError(f"{where}: hidden_size, intermediate_size or the heads' sizes are absurd. {_RESTORE}")
    architecture.other_tensors[f"{architecture.decoder}.norm.weight"] = (sizes.hidden_size,)
    architecture.matrices[HEAD] = Matrix("head", sizes.vocab_size, sizes.hidden_size)
    return architecture


_RESTORE = "Restore the model's own config.json."


def _add_layer(architecture: Architecture, sizes: _Sizes, layer: int) -> None:
    model_type, prefix = architecture.model_type, architecture.layer_prefix(layer)
    if sizes.layer_types and _FAMILIES[model_type].is_hybrid:
        is_recurrent = sizes.layer_types[layer] == "linear_attention"
    else:
        is_recurrent = _FAMILIES[model_type].is_hybrid and (layer + 1) % sizes.full_attention_interval > 0
    matrices, others = (_gated_delta_net if is_recurrent else _attention)(model_type, sizes)
    others = {f"{name}_layernorm.weight": (sizes.hidden_size,) for name in ("input", "post_attention")} | others

    is_sparse = layer not in (sizes.mlp_only_layers or ()) and (layer + 1) % sizes.decoder_sparse_step == 0
    if model_type in ("qwen3_moe", "qwen3_next") and is_sparse:
        architecture.experts = sizes.num_experts or 0
        architecture.carried += [f"{prefix}mlp.experts", f"{prefix}mlp.gate"]
        if sizes.shared_expert_intermediate_size:
            architecture.carried.append(f"{prefix}mlp.shared_expert_gate")
            matrices |= _mlp("mlp.shared_expert", sizes.hidden_size, sizes.shared_expert_intermediate_size, False)
    else:
        matrices |= _mlp("mlp", sizes.hidden_size, sizes.intermediate_size, model_type == "llama" and sizes.mlp_bias)
    architecture.matrices |= {prefix + name: matrix for name, matrix in matrices.items()}
    architecture.other_tensors |= {prefix + name: shape for name, shape in others.items()}


def _mlp(name: str, hidden: int, inner: int, bias: bool) -> dict[str, Matrix]:
    widening, narrowing = Matrix("linear", inner, hidden, bias), Matrix("linear", hidden, inner, bias)
    return {f"{name}.gate_proj": widening, f"{name}.up_proj": widening, f"{name}.down_proj": narrowing}


def _attention(model_type: str, sizes: _Sizes) -> _Parts:
    family, hidden = _FAMILIES[model_type], sizes.hidden_size
    head_dim = sizes.head_dim or family.head_dim or hidden // sizes.num_attention_heads
    queries = sizes.num_attention_heads * head_dim
    keys = (sizes.num_key_value_heads or sizes.num_attention_heads) * head_dim
    bias = model_type == "qwen2" or sizes.attention_bias
    matrices = {
        "self_attn.q_proj": Matrix("linear", queries * (2 if family.is_hybrid else 1), hidden, bias),
        "self_attn.k_proj": Matrix("linear", keys, hidden, bias),
        "self_attn.v_proj": Matrix("linear", keys, hidden, bias),
        "self_attn.o_proj": Matrix("linear", hidden, queries, bias and model_type != "qwen2"),
    }
    return matrices, {f"self_attn.{name}_norm.weight": (head_dim,) for name in "qk" if family.has_qk_norm}


def _gated_delta_net(model_type: str, sizes: _Sizes) -> _Parts:
    heads = sizes.linear_num_value_heads
    values = heads * sizes.linear_value_head_dim
    convolved = 2 * sizes.linear_num_key_heads * sizes.linear_key_head_dim + values
    rows = {"qkv": convolved, "z": values, "b": heads, "a": heads}
    if model_type == "qwen3_next":
        rows = {"qkvz": convolved + values, "ba": 2 * heads}
    matrices = {f"linear_attn.in_proj_{name}": Matrix("linear", n, sizes.hidden_size) for name, n in rows.items()}
    matrices["linear_attn.out_proj"] = Matrix("linear", sizes.hidden_size, values)
    return matrices, {
        "linear_attn.conv1d.weight": (convolved, 1, sizes.linear_conv_kernel_dim),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (sizes.linear_value_head_dim,),
    }
