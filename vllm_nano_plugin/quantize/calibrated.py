"""Quantizing with calibration text, a decoder layer at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ..checkpoint.architecture import GROUPS, HEAD
from ..checkpoint.manifest import Manifest
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import int8_spec, with_static
from ..checkpoint.stored import Entry, StoredModule
from ..checkpoint.tensor_files import READ_BLOCK_VALUES
from ..numerics.activations import StaticScale
from ..numerics.compensated import Compensator
from ..numerics.rows import Rows, quantize_rows, row_blocks
from ..progress import Progress
from .layerwise import LayerRunner, ObservedLayer
from .rounding import names_to_write, round_entries
from .smoothing import NORM_OF, smooth_layer, static_scale


@dataclass(frozen=True)
class Calibration:
    source: Checkpoint
    target: Manifest
    text: list[torch.Tensor]
    activations: str | None  # what to smooth for, if anything
    compensates: bool
    widths: dict[str, torch.Tensor] = field(default_factory=dict)  # of each row, where a size was fitted

    def entries(self, progress: Progress) -> Iterator[Entry]:
        runner, architecture = LayerRunner(self.source, self.text), self.target.architecture
        done: set[str] = set()
        for number in progress.track(range(architecture.layers), "Calibrating", architecture.layers):
            layer = runner.observe(number, self.compensates)
            done.update(layer.prefix + name for name in layer.tensors)
            yield from self._layer_entries(layer, runner.decoder.layers[number].self_attn.head_dim)
            del layer  # before the next one is loaded
        head = architecture.embedding if self.target.tied else HEAD
        if self.compensates and head in self.target.modules:
            done.add(f"{head}.weight")
            yield head, self._round_head(head, runner, progress)
        rest = [name for name in names_to_write(self.source, self.target) if name not in done]
        yield from round_entries(self.source, self.target, rest)

    def _layer_entries(self, layer: ObservedLayer, head_dim: int) -> Iterator[Entry]:
        static = self.activations == "static"
        # A float linear would have its scaled weights rounded to 16 bits again.
        whole = [group for group in GROUPS if all(layer.prefix + name in self.target.modules for name in group)]
        if self.activations:
            groups = whole if len(whole) == len(GROUPS) else [group for group in whole if group in NORM_OF]
            smooth_layer(layer, groups, static, head_dim, self.source.float_dtype)
        for group, seen in layer.inputs.items():
            names = [name for name in group if layer.prefix + name in self.target.modules]
            compensator = Compensator(seen.take_hessian()) if self.compensates and names else None
            # The inputs of o_proj and down_proj vary too much from token to token for one scale.
            rule = static_scale(seen) if static and group in NORM_OF and group in whole else None
            for name in names:
                module, weight = layer.prefix + name, layer.tensors.pop(f"{name}.weight")
                rows = compensator.round(weight, self._bits(module)) if compensator else quantize_rows(weight.cpu())
                yield module, self._stored(module, rows, layer.tensors.pop(f"{name}.bias", None), rule)
        for name, tensor in layer.tensors.items():
            yield layer.prefix + name, tensor.to("cpu", self.source.tensors.headers[layer.prefix + name].dtype)

    def _round_head(self, module: str, runner: LayerRunner, progress: Progress) -> StoredModule:
        compensator, bits = Compensator(runner.observe_head().take_hessian()), self._bits(module)
        blocks = self.source.tensors.read_blocks(self.source.stored_name(f"{module}.weight"))
        table = self.target.architecture.matrices[module]
        blocks = progress.track(
            blocks, "Rounding the head", len(list(row_blocks(table.rows, table.columns, READ_BLOCK_VALUES)))
        )
        parts = [compensator.round(weight.to(runner.device, torch.float32), bits[block]) for block, weight in blocks]
        return self._stored(module, Rows(*map(torch.cat, zip(*parts, strict=True))), None, None)

    def _bits(self, module: str) -> torch.Tensor:
        rows = self.target.architecture.matrices[module].rows
        return self.widths[module] if module in self.widths else torch.full((rows,), 8)

    def _stored(self, module: str, rows: Rows, bias: torch.Tensor | None, rule: StaticScale | None) -> StoredModule:
        spec = with_static(int8_spec(self.target.architecture.matrices[module]), rule)
        stored = StoredModule.from_rows(module, spec, rows, None if bias is None else bias.cpu())
        return stored.narrowed(self._bits(module))
