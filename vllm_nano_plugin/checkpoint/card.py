"""The model card: the hub's metadata, what we did, and then the source's own text."""

import re
from pathlib import Path
from typing import Any

import yaml
from rich.filesize import decimal

from ..errors import CheckpointError
from . import files
from .origin import Origin

MAX_CARD_BYTES = 16 << 20

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^---[ \t]*(?:\n|\Z)", re.DOTALL | re.MULTILINE)
_SOURCE_TEXT_FOLLOWS = "<!-- The source model's card follows. -->\n"
# True of the source, but not of a quantized copy: its parents, its successor, its scores and its loader.
_SOURCE_ONLY = ("base_model", "base_model_relation", "new_version", "model-index", "library_name")
_TAG = "nano_int8"


def write_card(folder: Path, source: Path, origin: Origin, weight_bytes: int, usage: str, is_nano: bool) -> None:
    """`usage` is Markdown that says how to run the model."""
    metadata, source_text = _read_card(source / files.CARD)
    metadata = {key: value for key, value in metadata.items() if key not in _SOURCE_ONLY}
    if origin.base_model:
        metadata["base_model"] = origin.base_model
    metadata["base_model_relation"] = "quantized"
    tags = metadata.get("tags") or []
    tags = [tag for tag in (tags if isinstance(tags, list) else [tags]) if tag != _TAG]
    metadata["tags"] = [*tags, _TAG] if is_nano else tags
    front_matter = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    sections = [f"---\n{front_matter}---\n", _describe(origin, weight_bytes), usage, _SOURCE_TEXT_FOLLOWS + source_text]
    (folder / files.CARD).write_text("\n".join(sections), encoding="utf-8", errors="surrogateescape")


def _read_card(path: Path) -> tuple[dict[str, Any], str]:
    """Its metadata, and its text without what an earlier run of ours put above it."""
    if not path.is_file():
        return {}, ""
    if path.stat().st_size > MAX_CARD_BYTES:
        raise CheckpointError(f"{path} is larger than {MAX_CARD_BYTES >> 20} MiB. Shorten it, or move it out.")
    text, metadata = path.read_text(encoding="utf-8-sig", errors="surrogateescape"), None
    if found := _FRONT_MATTER.match(text):
        try:
            metadata = yaml.safe_load(found[1])
        except (yaml.YAMLError, ValueError, RecursionError):
            metadata = None  # the block then stays in the text, where a reader still finds the licence
        if isinstance(metadata, dict):
            text = text[found.end() :]
    return metadata if isinstance(metadata, dict) else {}, text.split(_SOURCE_TEXT_FOLLOWS, 1)[-1]


def _describe(origin: Origin, weight_bytes: int) -> str:
    lines = [f"# {origin.base_model}, quantized" if origin.base_model else "# A quantized model", ""]
    if origin.base_model:
        link = f"[{origin.base_model}](https://huggingface.co/{origin.base_model})"
        lines.append(f"- Source: {link}, at revision `{origin.revision}`. Its licence and terms apply.")
    else:
        lines.append("- Source: a local model. Its licence and terms apply.")
    lines.append(f"- Weights: {decimal(weight_bytes)}, from {decimal(origin.source_bytes)}.")
    if score := origin.held_out:
        lines.append(f"- KL divergence from the source: {score.kl:.2g} nats, on {score.tokens:,} held-out tokens.")
        lines.append("  It leaves out the server's rounding of activations token by token.")
    lines += ["", "Made by vllm-nano-plugin with:", ""]
    # An indented block, which nothing in an option's value can end.
    lines += [f"    {line}" for step in origin.steps for line in f"{step}  # version {step.version}".splitlines()]
    return "\n".join(lines) + "\n"
