"""Tensors in safetensors files, read on demand."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from ..numerics.rows import row_blocks
from . import files
from .header import Header, Index
from .snapshot import Snapshot

_DTYPES = {
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
READ_BLOCK_VALUES = 1 << 24
# Opening a file parses its whole header, and only closing it releases the pages that were read.
_BYTES_BEFORE_CLOSING = 16 << 20


class TensorFiles:
    """Little of a file stays mapped once its tensors are gone. It must stay as `snapshot` first saw it."""

    def __init__(self, paths: list[Path], snapshot: Snapshot | None = None) -> None:
        self.paths, self.snapshot = paths, snapshot or Snapshot()
        self.headers: dict[str, Header] = {}
        self.homes: dict[str, Path] = {}  # by stored name
        reader = _Reader(self.snapshot)
        for path in paths:
            try:
                with self.snapshot.reading(path), safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        view = file.get_slice(name)
                        dtype = _dtype(view.get_dtype(), name, path)
                        self._add(
                            name, Header(name, dtype, tuple(view.get_shape()), partial(reader.read, path, name)), path
                        )
                        self.homes[name] = path
            except SafetensorError as error:
                raise files.unreadable(path, f"not a whole safetensors file ({error})") from error
        self.snapshot.require_unchanged()
        self.nbytes = sum(path.stat().st_size for path in paths)

    def _add(self, name: str, header: Header, path: Path) -> None:
        if name in self.headers:
            other = self.homes[self.headers[name].stored_name]
            raise CheckpointError(
                f"{path}: {name} is stored twice, here and in {other.name}, so the shards may be "
                "of two models. Save or download the model again, into an empty folder."
            )
        self.headers[name] = header

    def replace_headers(self, named: Iterable[tuple[str, Header]]) -> None:
        """From now on, show the files' tensors as these, which were made from them."""
        named, self.headers = list(named), {}
        for name, header in named:
            self._add(name, header, self.homes[header.stored_name])

    def read(self, name: str) -> torch.Tensor:
        return self.headers[name].read(None)

    def read_blocks(self, name: str, transposed: bool = False) -> Iterator[tuple[slice, torch.Tensor]]:
        """A tensor by blocks of rows, so that pages already read are released."""
        header = self.headers[name]
        rows, *rest = header.shape[::-1] if transposed else header.shape
        for block in row_blocks(rows, math.prod(rest), READ_BLOCK_VALUES):
            yield block, header.read(None)[:, block].T if transposed else header.read(block)

    def equal(self, first: str, second: str) -> bool:
        if second not in self.headers or self.headers[first].shape != self.headers[second].shape:
            return False
        pairs = zip(self.read_blocks(first), self.read_blocks(second), strict=True)
        return all(torch.equal(one, other) for (_, one), (_, other) in pairs)


def _dtype(code: str, name: str, path: Path) -> torch.dtype:
    if code not in _DTYPES:
        raise CheckpointError(f"{path}: {name}: the dtype {code} is not supported. Use a 16- or 32-bit model.")
    return _DTYPES[code]


class _Reader:
    """Keeps the last file open for a run of small tensors."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._path: Path | None = None
        self._file: Any = None
        self._names_read: set[object] = set()
        self._bytes_read = 0

    def read(self, path: Path, name: str, index: Index) -> torch.Tensor:
        with self._snapshot.reading(path):
            # Two reads from one mapping would share their memory, and a caller may write to its tensor.
            if path != self._path or (name, repr(index)) in self._names_read:
                self._path, self._file = path, safe_open(path, "pt")
                self._names_read, self._bytes_read = set(), 0
            tensor = self._file.get_tensor(name)
        tensor = tensor if index is None else tensor[index]
        self._names_read.add((name, repr(index)))
        self._bytes_read += tensor.nbytes
        if self._bytes_read >= _BYTES_BEFORE_CLOSING:
            self._path = self._file = None
        return tensor
