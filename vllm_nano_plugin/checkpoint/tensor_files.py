"""Tensors in safetensors files, read on demand."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from ..numerics.rows import row_blocks
from . import files
from .snapshot import Snapshot

_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F16": torch.float16,
    "F32": torch.float32,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
READ_BLOCK_VALUES = 1 << 24


class Header(NamedTuple):
    file: Path
    stored_name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFiles:
    """A file is mapped only while a tensor from it is alive, and must stay as `snapshot` first saw it."""

    def __init__(self, paths: list[Path], snapshot: Snapshot | None = None, rename: Callable[[str], str] = str) -> None:
        self.paths, self.snapshot = paths, snapshot or Snapshot()
        self.headers: dict[str, Header] = {}
        for path in paths:
            try:
                with self.snapshot.reading(path), safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        view = file.get_slice(name)
                        self._add(rename(name), name, path, view.get_dtype(), view.get_shape())
            except SafetensorError as error:
                raise files.unreadable(path, f"not a whole safetensors file ({error})") from error
        self.snapshot.require_unchanged()
        self.nbytes = sum(path.stat().st_size for path in paths)

    def _add(self, name: str, stored_name: str, path: Path, dtype: str, shape: list[int]) -> None:
        if name in self.headers:
            raise CheckpointError(
                f"{path}: {name} is stored twice, here and in {self.headers[name].file.name}, so the shards may be "
                "of two models. Save or download the model again, into an empty folder."
            )
        if dtype not in _DTYPES:
            raise CheckpointError(f"{path}: {name}: the dtype {dtype} is not supported. Use a 16- or 32-bit model.")
        self.headers[name] = Header(path, stored_name, _DTYPES[dtype], tuple(shape))

    def read(self, name: str) -> torch.Tensor:
        path = self.headers[name].file
        with self.snapshot.reading(path), safe_open(path, "pt") as file:
            return file.get_tensor(self.headers[name].stored_name)

    def read_blocks(self, name: str, transposed: bool = False) -> Iterator[tuple[slice, torch.Tensor]]:
        """A tensor by blocks of rows, mapped anew each time so that pages already read are released."""
        shape = self.headers[name].shape
        rows, *rest = shape[::-1] if transposed else shape
        for block in row_blocks(rows, math.prod(rest), READ_BLOCK_VALUES):
            yield block, self.read(name)[:, block].T if transposed else self.read(name)[block]

    def equal(self, first: str, second: str) -> bool:
        if second not in self.headers or self.headers[first].shape != self.headers[second].shape:
            return False
        pairs = zip(self.read_blocks(first), self.read_blocks(second), strict=True)
        return all(torch.equal(one, other) for (_, one), (_, other) in pairs)
