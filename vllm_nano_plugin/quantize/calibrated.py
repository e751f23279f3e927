"""Quantizing with calibration text, a decoder layer at a time."""

from collections.abc import Iterator

import torch

from ..checkpoint.architecture import GROUPS
from ..checkpoint.manifest import Manifest
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import int8_spec, with_static
from ..checkpoint.stored import Entry, StoredModule
from ..numerics.rows import quantize_rows
from ..progress import Progress
from .layerwise import LayerRunner, ObservedLayer
from .rounding import round_entries
from .smoothing import NORM_OF, smooth_layer, static_scale


def calibrated_entries(
    source: Checkpoint, target: Manifest, text: list[torch.Tensor], smoothing: str, progress: Progress
) -> Iterator[Entry]:
    runner, layers = LayerRunner(source, text), target.architecture.layers
    done: set[str] = set()
    for number in progress.track(range(layers), "Calibrating", layers):
        layer = runner.observe(number, with_covariance=False)
        done.update(layer.prefix + name for name in layer.tensors)
        head_dim = runner.decoder.layers[0].self_attn.head_dim
        smooth_layer(layer, list(GROUPS), smoothing == "static", head_dim, source.float_dtype)
        yield from _round_layer(layer, target, smoothing == "static")
        for name, tensor in layer.tensors.items():
            yield layer.prefix + name, tensor.to("cpu", source.tensors.headers[layer.prefix + name].dtype)
    yield from round_entries(source, target, [name for name in source.names if name not in done])


def _round_layer(layer: ObservedLayer, target: Manifest, static: bool) -> Iterator[Entry]:
    """Takes the tensors of the modules that it rounds out of `layer`."""
    for group, seen in layer.inputs.items():
        # The inputs of o_proj and down_proj vary too much from token to token for one scale.
        rule = static_scale(seen) if static and group in NORM_OF else None
        for name in group:
            module = layer.prefix + name
            spec = with_static(int8_spec(target.architecture.matrices[module]), rule)
            rows = quantize_rows(layer.tensors.pop(f"{name}.weight").cpu())
            bias = layer.tensors.pop(f"{name}.bias").cpu() if spec.has_bias else None
            yield module, StoredModule.from_rows(module, spec, rows, bias)
