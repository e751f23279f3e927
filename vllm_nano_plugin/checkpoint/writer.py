"""Writes a model folder: shards, their index, the config and the side files."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from . import files
from .experts import ExpertTensor
from .guard import guard_tensor, guarded_module
from .manifest import Manifest
from .spelling import Spelling
from .stored import Entry, StoredModule

# safetensors writes a file in one call, so a shard has to fit in memory.
DEFAULT_SHARD_BYTES = 256 << 20


def flatten(entries: Iterable[Entry]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in entries:
        if isinstance(value, StoredModule):
            yield from ((f"{name}.{part}", tensor) for part, tensor in value.file_tensors().items())
        else:
            yield name, value


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_weights(
    folder: Path,
    entries: Iterable[Entry],
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    stem: str = "model",
    spelling: Spelling | None = None,
) -> None:
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    held_bytes = total_bytes = 0

    def flush() -> None:
        nonlocal held_bytes
        path = folder / str(len(shards))
        save_file(held, path, metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
        shards.append(list(held))
        held.clear()
        held_bytes = 0

    for name, tensor in spelling.stored_tensors(entries) if spelling else flatten(entries):
        if held and held_bytes + tensor.nbytes > shard_bytes:
            flush()
        held[name] = tensor.contiguous()
        held_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    if len(shards) == 1:
        (folder / "0").rename(folder / f"{stem}.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file_name = f"{stem}-{number + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(number)).rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    write_index(folder, stem, weight_map, total_bytes)


def write_index(folder: Path, stem: str, weight_map: dict[str, str], total_bytes: int) -> None:
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(folder / f"{stem}.safetensors.index.json", index)


def write_checkpoint(
    folder: Path,
    entries: Iterable[Entry],
    plan: Manifest,
    config: Mapping[str, Any],
    spelling: Spelling,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> None:
    """A Nano checkpoint whose config lists the modules as they were written. `config` is the source's."""
    specs = {}

    def recorded() -> Iterator[Entry]:
        for name, value in entries:
            if isinstance(value, StoredModule):
                specs[name] = value.spec
            yield name, value

    write_weights(folder, chain(spelling.stored_tensors(recorded()), _guard(plan, spelling)), shard_bytes)
    written = replace(plan, modules=specs, expert_layouts=spelling.layouts)
    write_json(folder / files.CONFIG, written.to_config(config, spelling.of_module))


def _guard(plan: Manifest, spelling: Spelling) -> Iterator[tuple[str, torch.Tensor]]:
    if module := guarded_module(plan):
        name = spelling.of_tensor(f"{module}.weight")
        is_stack = plan.architecture.is_expert(module) and not ExpertTensor.parse(name)
        yield name, guard_tensor(stacked_experts=int(is_stack))
