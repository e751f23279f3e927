import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from .common import AsJson, Revision, print_json, print_table

if TYPE_CHECKING:
    from ..checkpoint.read.summary import CheckpointSummary


def inspect(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A Nano checkpoint: a folder or a hub name.")],
    revision: Revision = None,
    as_json: AsJson = False,
) -> None:
    """Validate a Nano checkpoint and show what it holds."""
    from ..checkpoint.read.summary import inspect_checkpoint

    (print_json if as_json else print_summary)(inspect_checkpoint(folder, revision=revision))


def print_summary(summary: "CheckpointSummary") -> None:
    head = "tied" if summary.tied_head else "separate" if summary.has_head else "no"
    print(f"{summary.path}: valid {summary.model_type} checkpoint, format {summary.format_version}, {head} head")
    print_table(
        ["kind", "modules", "weights", "bits per weight", "size"],
        (
            [name, str(kind.modules), f"{kind.weights:,}", f"{kind.bits_per_weight:.2f}", decimal(kind.bytes)]
            for name, kind in summary.kinds.items()
        ),
    )
    print(
        f"{decimal(summary.file_bytes)} in all, {summary.bits_per_weight:.2f} bits per weight, "
        f"{summary.file_bytes / summary.bf16_bytes:.1%} of bf16."
    )
    print_memory(summary)
    print_float_modules(summary)
    if origin := summary.origin:
        source = f"{origin.base_model} at {origin.revision}" if origin.base_model else "a local model"
        print(f"Made from {source}, of {decimal(origin.source_bytes)}, with:")
        for step in origin.steps:
            print(f"  {step}  # version {step.version}")
    print_held_out(summary)


def print_memory(summary: "CheckpointSummary") -> None:
    cpu, cuda, ascend = (decimal(summary.memory_bytes[device]) for device in ("cpu", "cuda", "ascend"))
    print(f"In memory: about {cpu} on a CPU, {cuda} on CUDA and {ascend} on an Ascend A2 or A3.")


def print_held_out(summary: "CheckpointSummary") -> None:
    if score := summary.origin and summary.origin.held_out:
        print(f"KL on held-out text: {score.kl:.4f} nats, over {score.tokens:,} tokens.")


def print_float_modules(summary: "CheckpointSummary") -> None:
    counts = Counter(re.sub(r"\.\d+\.", ".*.", name) for name in summary.float_modules)
    if counts:
        print("Left in float: " + ", ".join(name + f" ({n})" * ("*" in name) for name, n in counts.items()))
