"""Rounds a weight in a folded basis, with no float32 copy of the whole of it."""

import torch

from .basis import Basis
from .exact_columns import with_exact_columns
from .rotation import BLOCK
from .rows import BLOCK_VALUES, Rows, as_divisors, largest_code, narrowest, quantize_rows, rotated_steps, row_steps

_LIMIT = largest_code(8)
_PEAKED_BLOCKS = 16  # huge inputs came in one of the five most peaked columns, in every model that was tried


def quantize_in(basis: Basis, weight: torch.Tensor, device: torch.device | None = None) -> Rows:
    """Int8 rows of `weight` in `basis`. `device` does the arithmetic."""
    if not basis.is_folded:
        return quantize_rows(weight, rotates=bool(basis.rotation), device=device)
    reads_stream = basis.gain is not None
    return (_by_rows if reads_stream else _by_columns)(basis, weight, device)


def _parts(length: int, breadth: int) -> list[slice]:
    """Whole blocks of rows or of columns, about `BLOCK_VALUES` values at a time."""
    size = BLOCK * max(1, BLOCK_VALUES // (BLOCK * breadth))
    return [slice(start, start + size) for start in range(0, length, size)]


def _codes(values: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
    return (values / as_divisors(steps)).round_().clamp_(-_LIMIT, _LIMIT)


def _by_rows(basis: Basis, weight: torch.Tensor, device: torch.device | None) -> Rows:
    q = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
    scale = torch.empty(len(weight), dtype=torch.float32, device=weight.device)
    for part in _parts(*weight.shape):
        values = basis.fold(weight[part].to(device))
        scale[part] = steps = rotated_steps(row_steps(values))
        q[part] = _codes(values, steps).to(torch.int8)
    return Rows(q, narrowest(scale))


def _by_columns(basis: Basis, weight: torch.Tensor, device: torch.device | None) -> Rows:
    """Each folded row depends on all rows. So one pass over the columns finds the steps, and a second the codes."""
    source, parts = weight.to(device), _parts(*reversed(weight.shape))
    steps_of_parts = [row_steps(basis.fold(source[:, part])) for part in parts]
    steps = rotated_steps(torch.stack(steps_of_parts).amax(dim=0))
    q = torch.empty(weight.shape, dtype=torch.int8, device=source.device)
    for part in parts:
        q[:, part] = _codes(basis.fold(source[:, part]), steps)
    if basis.rotation:
        _refine_peaked_columns(q, steps, basis, source)
    return Rows(q.to(weight.device), narrowest(steps).to(weight.device))


def _refine_peaked_columns(q: torch.Tensor, steps: torch.Tensor, basis: Basis, weight: torch.Tensor) -> None:
    """Make the columns with the largest weights more exact, since a sink's huge input meets one of them."""
    column_peaks = torch.maximum(weight.amax(dim=0), -weight.amin(dim=0))
    block_peaks, places = column_peaks.float().view(-1, BLOCK).max(dim=1)
    for block in block_peaks.topk(min(_PEAKED_BLOCKS, len(block_peaks))).indices.tolist():
        columns = slice(block * BLOCK, (block + 1) * BLOCK)
        exact = basis.fold(weight[:, columns]) / as_divisors(steps)
        q[:, columns] = with_exact_columns(q[:, columns].float(), exact, places[block, None]).clamp_(-_LIMIT, _LIMIT)
