"""What vLLM sets aside for one request in its KV cache.

Layers that keep the same kind of state are put into groups of equal size, and each group takes blocks from one pool.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..checkpoint.format.manifest import float_config
from ..checkpoint.model.architecture import Architecture, AttentionSizes
from ..checkpoint.model.model_class import model_class_and_config
from .weights import FLOAT_BYTES, Outline

STEP_TOKENS = 2048  # as --max-num-batched-tokens
_STATE_BYTES = 4  # a recurrent state is kept in float32
_STATE_COPIES = 3  # the running state, and two for prefix caching. Older releases keep only one of those
_SCALE_BYTES = 8  # of the int8 cache, for each token and head
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")


class Device(NamedTuple):
    block_tokens: int
    steps_in_flight: int  # an accelerator's scheduler works one step ahead


DEVICES = {"cpu": Device(128, 1), "cuda": Device(16, 2), "ascend": Device(128, 2)}


@dataclass(frozen=True)
class CacheShape:
    """`layers` counts those that keep each kind of state: full, sliding, chunked, cross or recurrent."""

    layers: Counter[str]
    attention: AttentionSizes | None = None
    latent_width: int = 0  # latent attention keeps one vector for a token
    window: int = 0
    chunk: int = 0
    encoder_tokens: int = 0
    state_bytes: int = 0

    @classmethod
    def of(cls, outline: Outline, where: str) -> "CacheShape | None":
        """None if its layers' heads differ in size."""
        architecture = outline.manifest.architecture
        if architecture.kind == "encoder":
            return cls(Counter())
        config = model_class_and_config(float_config(outline.config), where)[1].get_text_config()
        states = _recurrent_states(architecture, config)
        layers = Counter(_attention_kinds(architecture, config, bool(states))) + Counter(recurrent=len(states))
        if architecture.kind == "encoder-decoder":
            layers["cross"] = architecture.layers
        if not (architecture.attention or states):
            return None
        rank = getattr(config, "kv_lora_rank", None)
        latent_width = rank + config.qk_rope_head_dim if rank else 0
        lengths = ("sliding_window", "attention_chunk_size", "max_source_positions")
        window, chunk, heard = (getattr(config, name, None) or 0 for name in lengths)
        return cls(layers, architecture.attention, latent_width, window, chunk, heard, max(states, default=0))

    def why_no_int8(self, device: str) -> str | None:
        causes = {
            "the model has no attention cache": not self.layers.keys() & {"full", "sliding"},
            "its kind of attention has none": self.latent_width or self.layers["cross"] or self.layers["chunked"],
            "Ascend's needs a checkpoint from `quantize --kv-cache-scales`": device == "ascend",
            "a CPU's needs heads of a multiple of 32": device == "cpu"
            and self.attention
            and self.attention.head_dim % 32,
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    def _token_bytes(self, is_int8: bool) -> int:
        if self.latent_width or not self.attention:
            return FLOAT_BYTES * self.latent_width
        _, heads, width = self.attention
        return heads * (2 * width + _SCALE_BYTES if is_int8 else 2 * width * FLOAT_BYTES)

    def pool_bytes(self, context: int, streams: int, device: Device, is_int8: bool) -> int:
        """For `streams` requests that all reach `context` tokens, and the one block that vLLM keeps empty."""
        if not self.layers:
            return 0
        block_tokens, token_bytes = device.block_tokens, self._token_bytes(is_int8)
        if self.state_bytes and token_bytes:  # a block grows until a recurrent state fits in it
            block_tokens *= math.ceil(self.state_bytes / (block_tokens * token_bytes))
        in_flight = device.steps_in_flight * STEP_TOKENS
        in_window, in_chunk = (min(context, kept + in_flight) for kept in (self.window - 1, self.chunk))
        blocks = {
            "full": math.ceil(context / block_tokens),
            "sliding": math.ceil(in_window / block_tokens) + 1,  # a window may begin within a block
            "chunked": math.ceil(in_chunk / block_tokens),
            "cross": math.ceil(self.encoder_tokens / block_tokens),
            "recurrent": _STATE_COPIES,
        }
        fewest, most = min(self.layers.values()), max(self.layers.values())
        group = most if most < 1.5 * fewest else fewest
        request_blocks = sum(math.ceil(count / group) * blocks[kind] for kind, count in self.layers.items())
        return (streams * request_blocks + 1) * group * max(block_tokens * token_bytes, self.state_bytes)


def _attention_kinds(architecture: Architecture, config: Any, is_recurrent: bool) -> list[str]:
    has_window = getattr(config, "sliding_window", None) and getattr(config, "use_sliding_window", True)
    usual = "sliding" if has_window else "mamba" if is_recurrent and not architecture.attention else "full"
    listed = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    own_layers = architecture.layers - (getattr(config, "num_kv_shared_layers", None) or 0)
    kinds = (listed or [usual] * own_layers)[:own_layers]
    names = (kind.removesuffix("_attention") for kind in kinds if kind not in _WITHOUT_ATTENTION)
    return [name if name in ("sliding", "chunked") else "full" for name in names]


def _recurrent_states(architecture: Architecture, config: Any) -> list[int]:
    """The bytes of each layer that has a convolution along the text: its last inputs, and any state beside them."""
    shapes, states = architecture.other_tensors, []
    for name, shape in shapes.items():
        if len(shape) == 3 and shape[1] == 1 and "conv" in name and architecture.layer_of(name) is not None:
            channels, _, taps = shape
            mixer = name.rsplit(".", 2)[0]
            output = architecture.matrices.get(f"{mixer}.out_proj") or architecture.matrices.get(f"{mixer}.o_proj")
            values = output.columns * _state_size(config) if output else 0
            states.append(FLOAT_BYTES * channels * (taps - 1) + _STATE_BYTES * values)
    return states


def _state_size(config: Any) -> int:
    """The values that a mixer keeps for each of its outputs."""
    names = ("linear_key_head_dim", "state_size", "ssm_state_size", "mamba_d_state")
    return max(getattr(config, name, 0) for name in names)
