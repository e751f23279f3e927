"""`vllm-nano quantize` as a function."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch
from rich.filesize import decimal

from ..checkpoint.format.manifest import Manifest
from ..checkpoint.format.origin import Step, digest, used_options
from ..checkpoint.format.policy import Selection, plan
from ..checkpoint.format.stored import Entry
from ..checkpoint.io.files import PathLike, user_path
from ..checkpoint.read.reader import Checkpoint
from ..checkpoint.read.summary import CheckpointSummary, inspect_checkpoint
from ..checkpoint.write.overwrite import check_target
from ..checkpoint.write.publish import publishing
from ..checkpoint.write.writer import DEFAULT_SHARD_BYTES, write_checkpoint
from ..corpus.samples import TextFile
from ..errors import CheckpointError, OptionError
from ..numerics.rotation import BLOCK
from ..progress import Progress
from .calibration.budget import WIDTHS, Budget
from .calibration.own_text import passage_lengths, write_passages
from .calibration.rounding import Calibration
from .calibration.sensitivity import measure_costs
from .calibration.text import split_text
from .quality import DEFAULT_MAX_KL, QualityCheck
from .resource_estimate import calibration_memory, output_sizes, require_disk
from .rounding import names_to_write, round_entries

_ENOUGH_TOKENS = 2048


@dataclass(frozen=True)
class QuantizeResult:
    source_bytes: int
    output: CheckpointSummary
    left_out: dict[str, list[str]] = field(default_factory=dict)  # the source's files that were not copied, by reason


def quantize_checkpoint(
    model: PathLike,
    out: PathLike,
    *,
    revision: str | None = None,
    policy: str = "all",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    activations: Literal["static", "dynamic", "rotated"] | None = None,
    calibration: PathLike | None = None,
    text_field: str | None = None,
    calibration_tokens: int = 16384,
    bits: float | None = None,
    size: int | None = None,
    widths: Sequence[int] | None = None,
    max_kl: float | None = None,
    copy: Sequence[str] = (),
    overwrite: bool = False,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    progress: bool = False,
) -> QuantizeResult:
    """Write the float `model`, a folder or a hub name, to the folder `out` as a Nano checkpoint.

    The arguments are the options of `vllm-nano quantize`; `size` is in bytes.
    """
    _check_options(activations, calibration, text_field, bits, size, widths)
    if calibration_tokens < 2:
        raise OptionError(f"--calibration-tokens: {calibration_tokens} is too few. Use a few thousand.")
    if max_kl is not None and not max_kl > 0:
        raise OptionError(f"--max-kl: {max_kl} cannot be met. Give a number above 0, such as {DEFAULT_MAX_KL}.")
    check_target(out, overwrite)  # these come before a long download
    text = TextFile(calibration, text_field) if calibration else None
    if text:
        text.check()
    source, reporter = open_float_model(model, revision), Progress(progress)
    target = plan(source.manifest, Selection(policy, include, exclude))
    if source.manifest.info.headless:
        reporter.warn(f"{model} has no output head, so it can embed or classify text, but not generate it.")
    smoothing = None if activations == "rotated" else activations
    fits_a_size = bits is not None or size is not None
    if fits_a_size:
        target.architecture.require_lm_head(source.folder, "fitting a size")
    if activations == "rotated" or (fits_a_size and not smoothing):
        target = target.rotated(with_head=fits_a_size)
    if activations == "rotated" and not target.has_rotated_rows:
        raise OptionError(f"--activations rotated: {BLOCK} divides the width of no linear of {model}. Leave it out.")
    facts = {"smoothed": bool(smoothing) or target.info.smoothed, "carried_tensors": source.count_carried(target)}
    target = replace(target, info=target.info.model_copy(update=facts))
    usual_limit = math.inf if fits_a_size else DEFAULT_MAX_KL
    quality = QualityCheck(source, max_kl or usual_limit, bool(max_kl) and max_kl != math.inf, reporter)
    quality.check_in_advance()
    sizes = output_sizes(source, target)
    disk = sum(sizes)
    if bits and 0 < bits < 8:
        disk = int(disk * bits / 8)
    disk = min(disk, size or disk)
    held_shard = min(disk, max(max_shard_bytes, *sizes) + max(sizes))
    text_paths = [user_path(calibration)] if calibration else []
    with publishing(out, overwrite, source, copy, text_paths) as output:
        reporter.say(f"Needs about {decimal(disk)} of disk, and {decimal(held_shard)} of memory for writing it.")
        require_disk(output.folder, Path(out), disk)
        job, held_out = _Job(source, target, output.folder, max_shard_bytes, reporter), None
        is_calibrated = bool(smoothing or text or fits_a_size)
        if is_calibrated:
            budget = Budget(source, target, bits, size, widths or WIDTHS) if fits_a_size else None
            held_out = job.calibrate(text, calibration_tokens, smoothing, budget, held_shard)
        else:
            job.round_plainly()
        score = quality.judge(Checkpoint(output.folder), held_out)
        options = used_options(
            policy=policy,
            include=include,
            exclude=exclude,
            activations=activations,
            calibration=text_paths and digest(text_paths[0]),
            text_field=text_field,
            calibration_tokens=is_calibrated and calibration_tokens,
            bits=bits,
            size=size,
            widths=widths and ",".join(map(str, sorted(widths))),
        )
        output.describe_nano(Step("quantize", options), target, score)
        summary = inspect_checkpoint(output.folder)  # before it replaces anything
    return QuantizeResult(source.tensors.nbytes, replace(summary, path=str(out)), output.side_files.left_out)


@dataclass(frozen=True)
class _Job:
    source: Checkpoint
    target: Manifest
    folder: Path
    shard_bytes: int
    progress: Progress

    def round_plainly(self) -> None:
        names = names_to_write(self.source, self.target)
        self._write(round_entries(self.source, self.target, self.progress.track(names, "Quantizing", len(names))))

    def calibrate(
        self, file: TextFile | None, max_tokens: int, activations: str | None, budget: Budget | None, held_shard: int
    ) -> list[torch.Tensor]:
        """Returns the text that was held out."""
        source, target, progress = self.source, self.target, self.progress
        text = split_text(source, file, max_tokens)
        if file and text.tokens < min(max_tokens, _ENOUGH_TOKENS):
            total = text.tokens + sum(map(len, text.held_out))
            progress.warn(f"{file.path} has only {total} tokens, which may do more harm than good. Give more.")
        writes_text, uses_gptq = bool(budget and not file), bool(budget or file)
        lengths = passage_lengths(source, max_tokens) if writes_text else [len(window) for window in text.windows]
        memory = calibration_memory(target.architecture, lengths, held_shard, uses_gptq, bool(budget), writes_text)
        progress.say(f"Calibration needs about {decimal(memory)} of memory in all, for {sum(lengths):,} tokens.")
        for name in source.names:  # a NaN is named now, and not by its effects an hour later
            source.read_float(name)
        windows = write_passages(source, text.windows, lengths, progress) if writes_text else text.windows
        widths = budget.allocate(measure_costs(source, target, windows, progress)) if budget else {}
        self._write(Calibration(source, target, windows, activations, uses_gptq, widths).entries(progress))
        return text.held_out

    def _write(self, entries: Iterable[Entry]) -> None:
        write_checkpoint(self.folder, entries, self.target, self.source.config, self.source.name_map, self.shard_bytes)


def _check_options(
    activations: str | None,
    calibration: PathLike | None,
    text_field: str | None,
    bits: float | None,
    size: int | None,
    widths: Sequence[int] | None,
) -> None:
    if activations not in (None, "static", "dynamic", "rotated"):
        raise OptionError(f"--activations: {activations!r} is unknown. Use static, dynamic or rotated.")
    if bits is not None and size is not None:
        raise OptionError("--bits and --size say the same thing. Give one of them.")
    if widths is not None and bits is None and size is None:
        raise OptionError("--widths limits the rows of a fitted model. Add --bits or --size.")
    if widths is not None and not (widths and set(widths) <= set(WIDTHS)):
        raise OptionError(f"--widths: {list(widths)} cannot be stored. Give numbers from 2 to 8, as in 4,8.")
    if text_field and not calibration:
        raise OptionError("--text-field names a field of the calibration file. Add --calibration FILE.")


def open_float_model(model: PathLike, revision: str | None = None) -> Checkpoint:
    source = Checkpoint(model, revision)
    if source.manifest.modules:
        raise CheckpointError(f"{model} is already a Nano checkpoint. Serve it as it is, or give the float model.")
    return source
