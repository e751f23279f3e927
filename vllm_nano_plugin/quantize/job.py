"""`vllm-nano quantize` as a function."""

import math
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from ..checkpoint.files import PathLike
from ..checkpoint.manifest import Manifest
from ..checkpoint.policy import plan
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import FormatInfo
from ..checkpoint.staging import check_target, staged_folder
from ..checkpoint.summary import CheckpointSummary, inspect_checkpoint
from ..checkpoint.writer import DEFAULT_SHARD_BYTES, write_checkpoint
from ..errors import CheckpointError, OptionError, OutputError
from ..progress import Progress
from .rounding import round_entries

Smoothing = Literal["static", "dynamic"]
CALIBRATION_TOKENS = 16384


@dataclass(frozen=True)
class QuantizeResult:
    source_bytes: int
    output: CheckpointSummary


def quantize_checkpoint(
    model: PathLike,
    out: PathLike,
    *,
    revision: str | None = None,
    activations: Smoothing | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int = CALIBRATION_TOKENS,
    overwrite: bool = False,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    progress: bool = False,
) -> QuantizeResult:
    """Write the float `model`, a folder or a hub name, to the folder `out` as a Nano checkpoint.

    `activations` prepares it for static or dynamic W8A8, from the text in `calibration` or a built-in one.
    """
    if activations not in (None, "static", "dynamic"):
        raise OptionError(f"--activations: {activations!r} is unknown. Use static or dynamic.")
    if calibration and not activations:
        raise OptionError("--calibration has no effect alone. Add --activations static or dynamic.")
    check_target(out, overwrite)  # before a long download
    source = open_float_model(model, revision)
    target = plan(source.manifest)
    reporter = Progress(progress)
    if activations:
        from .calibrated import calibrated_entries  # plain rounding does not wait for transformers
        from .layerwise import calibration_windows

        target = replace(target, info=FormatInfo(smoothed=True))
        text = calibration_windows(source, calibration, calibration_tokens)
        entries = calibrated_entries(source, target, text, activations, reporter)
    else:
        entries = round_entries(source, target, reporter.track(source.names, "Quantizing", len(source.names)))
    with staged_folder(out, overwrite, [source.folder]) as folder:
        _announce(source, target, folder, max_shard_bytes, reporter)
        write_checkpoint(folder, entries, target, source, max_shard_bytes)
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
