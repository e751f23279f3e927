"""Opens a float or Nano model folder, checked from its headers, and reads tensors on demand."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from ..errors import CheckpointError
from ..numerics.rows import row_blocks
from . import files
from .architecture import HEAD
from .foreign import already_quantized, check_modelslim, is_modelslim
from .ledger import Ledger
from .manifest import read_manifest
from .stored import Entry
from .stream import assemble

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
    "U8": torch.uint8,
}
_READ_BLOCK_VALUES = 1 << 24


class Header(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class TensorFiles:
    """Tensors in safetensors files. A file is mapped only while a tensor from it is alive."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        self.headers: dict[str, Header] = {}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        view = file.get_slice(name)
                        self._add(name, path, view.get_dtype(), view.get_shape())
            except SafetensorError as error:
                raise files.unreadable(path, f"not a whole safetensors file ({error})") from error

    def _add(self, name: str, path: Path, dtype: str, shape: list[int]) -> None:
        if name in self.headers:
            raise files.unreadable(path, f"{name} is stored twice, here and in {self.headers[name].file.name}")
        if dtype not in _DTYPES:
            raise CheckpointError(f"{path}: {name}: the dtype {dtype} is not supported. Use a 16- or 32-bit model.")
        self.headers[name] = Header(path, _DTYPES[dtype], tuple(shape))

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def read(self, name: str) -> torch.Tensor:
        with safe_open(self.headers[name].file, "pt") as file:
            return file.get_tensor(name)

    def read_blocks(self, name: str) -> Iterator[tuple[slice, torch.Tensor]]:
        """A tensor by blocks of rows, mapped anew each time so that pages already read are released."""
        rows, *rest = self.headers[name].shape
        for block in row_blocks(rows, math.prod(rest), _READ_BLOCK_VALUES):
            yield block, self.read(name)[block]

    def equal(self, first: str, second: str) -> bool:
        pairs = zip(self.read_blocks(first), self.read_blocks(second), strict=True)
        return all(torch.equal(one, other) for (_, one), (_, other) in pairs)


def _refuse_before_download(model: files.PathLike, revision: str | None) -> None:
    config = files.locate(model, revision, [files.CONFIG]) / files.CONFIG
    if config.is_file():  # an overlay has none
        read_manifest(files.read_json(config), f"{model}/{files.CONFIG}")


class Checkpoint:
    def __init__(self, model: files.PathLike, revision: str | None = None) -> None:
        if not Path(model).expanduser().exists():
            _refuse_before_download(model, revision)
        self.folder = files.locate(model, revision)
        if files.is_overlay(self.folder):
            raise files.overlay_error(model)
        if is_modelslim(self.folder):
            raise already_quantized(model, "msModelSlim", lambda: check_modelslim(self.folder))
        self.config = files.read_json(self.folder / files.CONFIG)
        self.manifest = read_manifest(self.config, str(self.folder / files.CONFIG))
        self.tensors = TensorFiles(files.weight_files(self.folder))
        ledger = Ledger(self.manifest, str(self.folder))
        headers = self.tensors.headers.items()
        self._names = [name for name, header in headers if ledger.admit(name, header.dtype, header.shape)]
        ledger.close()
        self.carried = [name for name in self._names if self.manifest.architecture.carrier_of(name)]
        self._check_experts(ledger)
        if (expected := self.manifest.info.carried_tensors) not in (0, len(self.carried)):
            raise ledger.fault("carried_tensors", f"the config counts {expected}, the files hold {len(self.carried)}")
        if self.manifest.tied and self._stores_another_head():
            self.manifest = self.manifest.untied()

    def _check_experts(self, ledger: Ledger) -> None:
        """vLLM stacks a layer's experts into one parameter, and does not notice a gap in it."""
        architecture, names = self.manifest.architecture, self.tensors.headers
        for module in (name for name in architecture.carried if name.endswith(".experts")):
            if f"{module}.gate_up_proj" not in names:  # else they are stored stacked
                for expert, part in product(range(architecture.experts), ("gate", "up", "down")):
                    if (name := f"{module}.{expert}.{part}_proj.weight") not in names:
                        raise ledger.fault(name, "the tensor is missing")

    def _stores_another_head(self) -> bool:
        embedding = self.manifest.architecture.embedding
        parts = [name.removeprefix(HEAD) for name in self._names if name.startswith(f"{HEAD}.")]
        return not all(self.tensors.equal(HEAD + part, embedding + part) for part in parts)

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the model's own float tensors."""
        return self.tensors.headers[next(iter(self.manifest.architecture.other_tensors))].dtype

    @cached_property
    def names(self) -> list[str]:
        """The tensors to load, those of a module together, and a tied head left out."""
        return sorted(name for name in self._names if not (self.manifest.tied and name.startswith(f"{HEAD}.")))

    def stored_name(self, name: str) -> str:
        """Where a float tensor is: a tied head's weight is the embedding's."""
        is_tied_head = self.manifest.tied and name == f"{HEAD}.weight"
        return f"{self.manifest.architecture.embedding}.weight" if is_tied_head else name

    def entries(self) -> Iterator[Entry]:
        """Every float tensor and quantized module, with the values checked."""
        return assemble(self.manifest, ((name, self.tensors.read(name)) for name in self.names), str(self.folder))
