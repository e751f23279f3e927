"""Weights and cache together: what fits in a device's memory, and the command that serves it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ..checkpoint.format.manifest import float_config
from ..checkpoint.format.schema import QUANT_METHOD
from ..checkpoint.model.model_class import PRETRAINING_CLASSES, class_label, model_class_and_config
from ..devices import DEVICES
from ..errors import OptionError
from ..kernels.cache_layout import INT8_CACHE
from .cache import STEP_TOKENS, CacheShape
from .weights import Outline, options_for_fewer_bits

USUAL_CONTEXT = 8192
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")  # the endings of their classes' names
_LEAST_RESERVE, _RESERVED_SHARE = 3 * 10**9, 0.1  # for vLLM itself, activations and graphs


@dataclass(frozen=True)
class Setup:
    weights: str  # float or int8
    cache: str
    weight_bytes: int
    cache_bytes: int
    streams_that_fit: int | None  # None if no memory was given

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes


@dataclass(frozen=True)
class Fit:
    device: str
    context: int
    streams: int
    memory_bytes: int | None
    reserved_bytes: int | None
    setups: list[Setup]
    why_no_int8_cache: str | None
    fits: bool | None  # whether all the streams do, with int8 weights
    command: str | None  # for as many of them as fit
    fewer_bits: str | None = None  # options of `quantize` that would save memory on this device
    why_not_served: str | None = None


def plan_fit(
    outline: Outline,
    model: Sequence[str],
    weight_bytes: tuple[int, int],
    device: str,
    context: int | None,
    streams: int,
    memory: int | None,
) -> Fit | None:
    """`model` is how `vllm serve` names it, and `weight_bytes` are in float and in int8. None if there is no plan."""
    positions = outline.manifest.architecture.positions
    if context and positions and context > positions:
        raise OptionError(f"--context: {model[0]} takes at most {positions} tokens. Ask for no more.")
    context = context or min(USUAL_CONTEXT, positions or USUAL_CONTEXT)
    shape = CacheShape.of(outline, model[0])
    if shape is None:
        return None
    reserve = max(_LEAST_RESERVE, int(_RESERVED_SHARE * memory)) if memory else None

    label = class_label(outline.config)
    # A model that pools may have to read each text in one step.
    step = max(shape.least_step, streams, 0 if label.endswith(_GENERATORS) else context)

    def pool(count: int, cache: str) -> int:
        return shape.pool_bytes(context, count, step, DEVICES[device], cache == "int8")

    def set_up(weights: str, cache: str) -> Setup:
        own, fitting = weight_bytes[weights == "int8"], None
        if memory and reserve:
            room, each = memory - reserve - own - pool(0, cache), pool(1, cache) - pool(0, cache)
            fitting = max(0, room // each) if each else streams * (room >= 0)
        return Setup(weights, cache, own, pool(streams, cache), fitting)

    why_no_int8 = shape.why_no_int8(DEVICES[device])
    ours = [set_up("int8", cache) for cache in (["float"] if why_no_int8 else ["float", "int8"])]
    served = [streams if setup.streams_that_fit is None else min(streams, setup.streams_that_fit) for setup in ours]
    count, cache = max(served), ours[served.index(max(served))].cache  # the float cache, unless int8 serves more
    flags = _serving_flags(shape, device, context, count, step, pool(count, cache), cache)
    if label.endswith(PRETRAINING_CLASSES):
        flags += ["--convert", "embed"]
    command = shlex.join(["vllm", "serve", *model, *flags]) if count else None
    fits = count == streams if memory else None
    return Fit(
        device=device,
        context=context,
        streams=streams,
        memory_bytes=memory,
        reserved_bytes=reserve,
        setups=[set_up("float", "float"), *ours],
        why_no_int8_cache=why_no_int8,
        fits=fits,
        command=command,
        fewer_bits=options_for_fewer_bits(outline, DEVICES[device]),
    )


def needs_class_in_vllm(outline: Outline) -> bool:
    """Whether vLLM cannot fall back on transformers' class for this model."""
    model_class, _ = model_class_and_config(float_config(outline.config), "")
    return not model_class.is_backend_compatible()


def _serving_flags(
    shape: CacheShape, device: str, context: int, streams: int, step: int, pool: int, cache: str
) -> list[str]:
    flags: dict[str, object] = {"quantization": QUANT_METHOD}
    if not shape.layers:  # an encoder, whose own files say how long a text may be
        flags["runner"] = "pooling"
    else:
        flags |= {"max-model-len": context, "max-num-seqs": streams, "kv-cache-memory-bytes": pool}
    if cache == "int8":
        flags["kv-cache-dtype"] = INT8_CACHE
    depends_on_step = shape.layers.keys() & {"sliding", "chunked", "cross"}
    if depends_on_step or (shape.layers and step > STEP_TOKENS):
        flags["max-num-batched-tokens"] = step
    if shape.layers["recurrent"]:
        flags["mamba-ssm-cache-dtype"] = "float32"
    if device == "cpu":  # vLLM wants this share of all memory to be free, even when the cache's size is given
        flags["gpu-memory-utilization"] = 0.05
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]
