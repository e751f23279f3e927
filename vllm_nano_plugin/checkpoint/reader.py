"""Opens a float or Nano model folder, checked from its headers, and reads tensors on demand."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from . import files, hub
from .foreign import already_quantized, check_modelslim, is_modelslim
from .ledger import Ledger
from .manifest import Manifest, read_manifest
from .native_head import with_native_head
from .snapshot import Snapshot
from .spelling import Spelling
from .stored import Entry, StoredModule
from .stream import assemble, require_finite, weight_headers, with_tied_table
from .tensor_files import TensorFiles
from .tying import settled_by_files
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
        stored = list(weight_headers(self.manifest, self.tensors.headers.values(), str(self.folder)))
        if not self.manifest.modules:
            shapes = {header.stored_name: header.shape for header in stored}
            self.manifest = replace(self.manifest, architecture=with_native_head(self.manifest.architecture, shapes))
        self.spelling = Spelling(self.manifest.architecture, self.manifest.expert_layouts)
        canonical = self.spelling.canonical_headers(stored, str(self.folder))
        self.tensors.replace_headers(with_tied_table(self.manifest, canonical))
        if not self.manifest.tied:  # a tied model's tables are compared once their shapes are checked
            self.manifest = settled_by_files(self.manifest, self.tensors)
        ledger = Ledger(self.manifest, str(self.folder))
        headers = self.tensors.headers.items()
        self._names = [name for name, header in headers if ledger.admit(name, header.dtype, header.shape)]
        ledger.close()
        self.carried = ledger.carried
        expected, held = self.manifest.info.carried_tensors, self.count_carried(self.manifest)
        # Whether float experts were counted depended on the writer's transformers. The ledger has checked those.
        if expected not in (0, held, len(self.carried)):
            raise ledger.fault("carried_tensors", f"the config counts {expected}, the files hold {held}")
        self.manifest = settled_by_files(self.manifest, self.tensors)

    def count_carried(self, target: Manifest) -> int:
        """The `carried_tensors` of this model as `target`: those carried here, and its float experts and draft head."""
        architecture = self.manifest.architecture
        stored_names = set(self.carried)
        for name in self._names:
            module = architecture.module_of(name)
            if module not in target.modules and (
                architecture.is_expert(module) or module in architecture.draft_matrices
            ):
                stored_names.add(self.tensors.headers[name].stored_name)
        return len(stored_names)

    @property
    def input_files(self) -> list[Path]:
        """The files at the top of the folder, which no output may replace."""
        return [path for path in self.folder.iterdir() if path.is_file()]

    @property
    def float_dtype(self) -> torch.dtype:
        """The dtype of the model's own float tensors."""
        weights = [name for name in self.names if name.endswith(".weight")]
        return self.tensors.headers[weights[0]].dtype if weights else torch.float32

    @cached_property
    def names(self) -> list[str]:
        """The tensors to load, those of a module together, and a tied head left out."""
        architecture = self.manifest.architecture
        left_out = architecture.head if self.manifest.tied else ""
        return sorted(name for name in self._names if architecture.module_of(name) != left_out)

    def stored_name(self, name: str) -> str:
        """Where a float tensor is: a tied head's weight is the embedding's."""
        architecture = self.manifest.architecture
        is_tied_head = self.manifest.tied and name == f"{architecture.head}.weight"
        return f"{architecture.embedding}.weight" if is_tied_head else name

    def weight_blocks(self, module: str) -> Iterator[tuple[slice, torch.Tensor]]:
        """A float matrix, by blocks of its outputs."""
        transposed = self.manifest.architecture.matrices[module].transposed
        return self.tensors.read_blocks(self.stored_name(f"{module}.weight"), transposed)

    def read_float(self, name: str) -> torch.Tensor:
        """A float tensor, with its values checked."""
        tensor = self.tensors.read(self.stored_name(name))
        require_finite(self.manifest, name, tensor, str(self.folder))
        return tensor

    def final_norm(self) -> dict[str, torch.Tensor]:
        names = (name for name in self.manifest.architecture.final_norm if name in self.tensors.headers)
        return {name: self.read_float(name) for name in names}

    def entry(self, module: str) -> StoredModule:
        """A module that the manifest lists."""
        spec = self.manifest.modules[module]
        parts = [
            part for part in spec.tensors() | spec.tensors(packed=True) if f"{module}.{part}" in self.tensors.headers
        ]
        return StoredModule(spec, {part: self.tensors.read(f"{module}.{part}") for part in parts})

    def entries(self) -> Iterator[Entry]:
        """Every float tensor and quantized module, with the values checked."""
        yield from assemble(self.manifest, ((name, self.tensors.read(name)) for name in self.names), str(self.folder))
        self.snapshot.require_unchanged()
