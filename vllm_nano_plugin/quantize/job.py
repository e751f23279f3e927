"""`vllm-nano quantize` as a function."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from ..checkpoint.files import PathLike
from ..checkpoint.manifest import Manifest
from ..checkpoint.policy import plan
from ..checkpoint.reader import Checkpoint
from ..checkpoint.staging import check_target, staged_folder
from ..checkpoint.summary import CheckpointSummary, inspect_checkpoint
from ..checkpoint.writer import DEFAULT_SHARD_BYTES, write_metadata, write_weights
from ..errors import CheckpointError, OutputError
from ..progress import Progress
from .rounding import round_entries


@dataclass(frozen=True)
class QuantizeResult:
    source_bytes: int
    output: CheckpointSummary


def quantize_checkpoint(
    model: PathLike,
    out: PathLike,
    *,
    revision: str | None = None,
    overwrite: bool = False,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    progress: bool = False,
) -> QuantizeResult:
    """Write the float `model`, a folder or a hub name, to the folder `out` as a Nano checkpoint."""
    check_target(out, overwrite)  # before a long download
    source = open_float_model(model, revision)
    target = plan(source.manifest)
    reporter = Progress(progress)
    with staged_folder(out, overwrite, [source.folder]) as folder:
        _announce(source, target, folder, max_shard_bytes, reporter)
        names = reporter.track(source.names, "Quantizing", len(source.names))
        write_weights(folder, round_entries(source, target, names), max_shard_bytes)
        write_metadata(folder, target.to_config(source.config), source.folder)
    return QuantizeResult(source.tensors.nbytes, inspect_checkpoint(out))


def open_float_model(model: PathLike, revision: str | None = None) -> Checkpoint:
    source = Checkpoint(model, revision)
    if source.manifest.modules:
        raise CheckpointError(f"{model} is already a Nano checkpoint. Serve it as it is, or give the float model.")
    return source


def _announce(source: Checkpoint, target: Manifest, folder: Path, shard_bytes: int, reporter: Progress) -> None:
    """State what the job needs, and refuse one that the disk cannot hold."""
    headers = {name: source.tensors.headers[name] for name in source.names}
    sizes = [
        math.prod(header.shape) if name.rpartition(".")[0] in target.modules else header.nbytes
        for name, header in headers.items()
    ]
    disk, free = sum(sizes), shutil.disk_usage(folder).free
    memory = min(disk, max(shard_bytes, *sizes) + max(sizes))
    reporter.say(f"Needs about {decimal(disk)} of disk, and {decimal(memory)} of memory beyond torch's own.")
    if disk > free:
        raise OutputError(
            f"{folder.parent.parent}: the output needs {decimal(disk)}, but {decimal(free)} is free. "
            "Free some space or choose another disk."
        )
