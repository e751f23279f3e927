"""Opens a float or Nano model folder, checked from its headers, and reads tensors on demand."""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch

from . import files, hub
from .architecture import HEAD
from .foreign import already_quantized, check_modelslim, is_modelslim
from .ledger import Ledger
from .manifest import Manifest, read_manifest
from .snapshot import Snapshot
from .stored import Entry, StoredModule
from .stream import assemble, require_finite
from .tensor_files import TensorFiles
from .weight_files import refuse_adapter, refuse_redirection, weight_files


def _read_config(folder: Path, where: str) -> tuple[dict[str, Any], Manifest]:
    refuse_adapter(folder)
    config = files.read_json(folder / files.CONFIG)
    refuse_redirection(config, where)
    return config, read_manifest(config, where)


def _refuse_before_download(model: str, revision: str | None) -> None:
    folder = files.locate(model, revision, [files.CONFIG, files.ADAPTER_CONFIG])
    if (folder / files.CONFIG).is_file() or (folder / files.ADAPTER_CONFIG).is_file():
        _read_config(folder, f"{model}/{files.CONFIG}")
    elif files.holds_only_an_overlay(hub.list_files(model, revision)):
        raise files.overlay_error(model)


class Checkpoint:
    def __init__(self, model: files.PathLike, revision: str | None = None) -> None:
        if not files.user_path(model).exists():
            _refuse_before_download(str(model), revision)
        self.folder = files.locate(model, revision)
        if files.is_overlay(self.folder):
            raise files.overlay_error(model)
        if is_modelslim(self.folder):
            raise already_quantized(model, "msModelSlim", lambda: check_modelslim(self.folder))
        self.snapshot = Snapshot([self.folder / files.CONFIG, self.folder / files.INDEX])
        self.config, self.manifest = _read_config(self.folder, str(self.folder / files.CONFIG))
        self.tensors = TensorFiles(weight_files(self.folder), self.snapshot)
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
    def input_files(self) -> list[Path]:
        """The files at the top of the folder, which no output may replace."""
        return [path for path in self.folder.iterdir() if path.is_file()]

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

    def read_float(self, name: str) -> torch.Tensor:
        """A float tensor, with its values checked."""
        tensor = self.tensors.read(self.stored_name(name))
        require_finite(self.manifest, name, tensor, str(self.folder))
        return tensor

    def entry(self, module: str) -> StoredModule:
        """A quantized module. A tied head is the embedding."""
        module = self.stored_name(f"{module}.weight").removesuffix(".weight")
        spec = self.manifest.modules[module]
        parts = [part for part in spec.tensors() | spec.tensors(packed=True) if f"{module}.{part}" in self.names]
        return StoredModule(spec, {part: self.tensors.read(f"{module}.{part}") for part in parts})

    def entries(self) -> Iterator[Entry]:
        """Every float tensor and quantized module, with the values checked."""
        yield from assemble(self.manifest, ((name, self.tensors.read(name)) for name in self.names), str(self.folder))
        self.snapshot.require_unchanged()
