"""`vllm-nano quantize` as a function."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rich.filesize import decimal

from ..checkpoint.files import PathLike
from ..checkpoint.manifest import Manifest
from ..checkpoint.policy import Selection, plan
from ..checkpoint.reader import Checkpoint
from ..checkpoint.staging import check_target, staged_folder
from ..checkpoint.summary import CheckpointSummary, inspect_checkpoint
from ..checkpoint.writer import DEFAULT_SHARD_BYTES, write_checkpoint
from ..corpus.samples import check_samples
from ..errors import CheckpointError, OptionError, OutputError
from ..progress import Progress
from .budget import Budget
from .rounding import names_to_write, round_entries

_ENOUGH_TOKENS = 2048


@dataclass(frozen=True)
class QuantizeResult:
    source_bytes: int
    output: CheckpointSummary


def quantize_checkpoint(
    model: PathLike,
    out: PathLike,
    *,
    revision: str | None = None,
    policy: str = "all",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    activations: Literal["static", "dynamic"] | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int = 16384,
    bits: float | None = None,
    size: int | None = None,
    overwrite: bool = False,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    progress: bool = False,
) -> QuantizeResult:
    """Write the float `model`, a folder or a hub name, to the folder `out` as a Nano checkpoint.

    The arguments are the options of `vllm-nano quantize`; `size` is in bytes.
    """
    fits = _check_options(activations, calibration, bits, size)
    check_target(out, overwrite)  # these come before a long download
    if calibration:
        check_samples(calibration)
    if revision and Path(model).expanduser().exists():
        raise OptionError(f"--revision is for a hub name, and {model} is a folder. Leave it out.")
    source, reporter = open_float_model(model, revision), Progress(progress)
    target = plan(source.manifest, Selection(policy, include, exclude))
    facts = {"smoothed": bool(activations) or target.info.smoothed, "carried_tensors": len(source.carried)}
    target = replace(target, info=target.info.model_copy(update=facts))
    names = names_to_write(source, target)
    with staged_folder(out, overwrite, [source.folder, *filter(None, [calibration])]) as folder:
        _announce(source, target, folder, max_shard_bytes, reporter, size, bits)
        if activations or calibration:
            # Imported here, so that plain rounding does not wait for transformers.
            from .calibrated import Calibration
            from .layerwise import calibration_windows, least_memory
            from .sensitivity import measure_costs

            target.architecture.require_dense(model, "calibration")
            budget = Budget(source, target, bits, size) if fits else None
            text = calibration_windows(source, calibration, calibration_tokens)
            tokens = sum(map(len, text))
            if calibration and tokens < min(calibration_tokens, _ENOUGH_TOKENS):
                reporter.warn(f"{calibration} has only {tokens} tokens, which may do more harm than good. Give more.")
            memory = least_memory(target.architecture, tokens, with_covariance=bool(calibration))
            reporter.say(f"Calibration needs at least {decimal(memory)} more, for {tokens:,} tokens.")
            widths = budget.allocate(measure_costs(source, target, text, reporter)) if budget else {}
            entries = Calibration(source, target, text, activations, bool(calibration), widths).entries(reporter)
        else:
            entries = round_entries(source, target, reporter.track(names, "Quantizing", len(names)))
        write_checkpoint(folder, entries, target, source, max_shard_bytes)
        summary = inspect_checkpoint(folder)  # before it replaces anything
    return QuantizeResult(source.tensors.nbytes, replace(summary, path=str(out)))


def _check_options(activations: str | None, calibration: PathLike | None, bits: float | None, size: int | None) -> bool:
    """Returns whether a size is to be fitted."""
    if activations not in (None, "static", "dynamic"):
        raise OptionError(f"--activations: {activations!r} is unknown. Use static or dynamic.")
    if bits is not None and size is not None:
        raise OptionError("--bits and --size say the same thing. Give one of them.")
    fits = bits is not None or size is not None
    if fits and not calibration:
        raise OptionError("Rows of fewer than 8 bits are useless without calibration. Add --calibration FILE.")
    return fits


def open_float_model(model: PathLike, revision: str | None = None) -> Checkpoint:
    source = Checkpoint(model, revision)
    if source.manifest.modules:
        raise CheckpointError(f"{model} is already a Nano checkpoint. Serve it as it is, or give the float model.")
    return source


def _announce(
    source: Checkpoint,
    target: Manifest,
    folder: Path,
    shard_bytes: int,
    reporter: Progress,
    size: int | None,
    bits: float | None,
) -> None:
    """State what the job needs, and refuse one that the disk cannot hold."""
    headers = {name: source.tensors.headers[source.stored_name(name)] for name in names_to_write(source, target)}
    sizes = [
        math.prod(header.shape) if name.rpartition(".")[0] in target.modules else header.nbytes
        for name, header in headers.items()
    ]
    disk, free = sum(sizes), shutil.disk_usage(folder).free
    disk = min(disk, size or disk, int(disk * bits / 8) if bits and 0 < bits < 8 else disk)
    memory = min(disk, max(shard_bytes, *sizes) + max(sizes))
    reporter.say(f"Needs about {decimal(disk)} of disk, and {decimal(memory)} of memory for writing it.")
    if disk > free:
        raise OutputError(
            f"{folder.parent.parent}: the output needs {decimal(disk)}, but {decimal(free)} is free. "
            "Free some space or choose another disk."
        )
