"""Chooses each row's width so that the whole model fits a size at the least cost in quality."""

import math

import torch
from rich.filesize import decimal

from ..checkpoint.manifest import Manifest
from ..checkpoint.reader import Checkpoint
from ..errors import OptionError
from ..numerics.packing import packed_width
from .rounding import names_to_write

WIDTHS = (2, 4, 6, 8)
Costs = dict[str, torch.Tensor]  # for each linear, [width, row]

_INDEX_BYTES = 8  # what each row of a truequant module pays for its place
_HEADER_BYTES = 112  # about what safetensors spends on describing a tensor


class Budget:
    """The bytes that the rows of the linears may take, once everything else is paid for."""

    def __init__(self, source: Checkpoint, target: Manifest, bits: float | None, size: int | None) -> None:
        matrices = target.architecture.matrices
        decoder = target.without_draft_head().modules
        self.linears = {name: matrices[name] for name in decoder if matrices[name].role != "embedding"}
        weights = fixed = headers = 0
        for name in names_to_write(source, target):
            header = source.tensors.headers[source.stored_name(name)]
            module, part = target.architecture.module_of(name), name.rpartition(".")[2]
            count = math.prod(header.shape)
            weights += count
            if module is None or module not in target.modules:
                fixed, headers = fixed + header.nbytes, headers + 1
            elif part == "bias":
                fixed, headers = fixed + 2 * count, headers + 1
            else:
                fixed += 2 * matrices[module].rows + count * (module not in self.linears)
                headers += 6 if module in self.linears else 2
        if size is not None:
            fixed += headers * _HEADER_BYTES
        wanted = size if size is not None else (bits or 0) * weights / 8
        least, most = (fixed + sum(self._bytes(name, width, 0) for name in self.linears) for width in (2, 8))
        if not least <= wanted <= 1.01 * most:
            raise OptionError(
                f"{'--bits' if size is None else '--size'}: this model can be fitted to between {decimal(least)} and "
                f"{decimal(most)}, or {8 * least / weights:.2f} to {8 * most / weights:.2f} bits a weight. "
                "Ask for a size in that range."
            )
        self.row_bytes = wanted - fixed

    def _bytes(self, name: str, width: int, protected: int) -> int:
        rows, columns = self.linears[name].rows, self.linears[name].columns
        if width == 8:
            return rows * columns
        return protected * columns + (rows - protected) * packed_width(columns, width) + rows * _INDEX_BYTES

    def _saving(self, name: str, width: int) -> int:
        return self.linears[name].columns - packed_width(self.linears[name].columns, width)

    def _best_width(self, name: str, cost: torch.Tensor, price: float) -> tuple[int, int]:
        """The width of the module's degraded rows, and its bytes, when a byte is worth `price`."""
        options = []
        for width, degraded in zip(WIDTHS, cost, strict=True):
            keep = degraded - cost[-1] > price * self._saving(name, width)
            size = self._bytes(name, width, int(keep.sum()))
            options.append((float(torch.where(keep, cost[-1], degraded).double().sum()) + price * size, size, width))
        _, size, width = min(options)
        return width, size

    def allocate(self, costs: Costs) -> dict[str, torch.Tensor]:
        """Each row's width. A module has one width besides 8."""
        unmeasured = sum(self._bytes(name, 8, 0) for name in self.linears if name not in costs)  # these keep 8 bits
        row_bytes = self.row_bytes - unmeasured
        if row_bytes < sum(self._bytes(name, WIDTHS[0], 0) for name in costs):
            raise OptionError(
                "The size cannot be met, since the experts that the calibration text did not reach keep 8 bits. "
                "Give more varied text, or ask for a larger size."
            )
        low, high = -80.0, 40.0  # logarithms of the price
        for _ in range(26):
            middle = (low + high) / 2
            size = sum(self._best_width(name, cost, math.exp(middle))[1] for name, cost in costs.items())
            low, high = (middle, high) if size > row_bytes else (low, middle)
        widths = {name: self._best_width(name, cost, math.exp(high))[0] for name, cost in costs.items()}
        bits = {name: torch.full((self.linears[name].rows,), width) for name, width in widths.items()}
        # A module's change of width is a coarse step, so single rows take up what is left.
        if names := [name for name in costs if widths[name] < 8]:
            spare = row_bytes - sum(self._bytes(name, width, 0) for name, width in widths.items())
            prices = torch.cat([torch.full_like(bits[name], self._saving(name, widths[name])) for name in names])
            gains = torch.cat([costs[name][WIDTHS.index(widths[name])] - costs[name][-1] for name in names])
            order = (gains / prices).argsort(descending=True, stable=True)
            protected = (prices[order].cumsum(0) <= int(spare))[order.argsort()]
            for name, keep in zip(names, protected.split([len(bits[name]) for name in names]), strict=True):
                bits[name][keep] = 8
        return bits
