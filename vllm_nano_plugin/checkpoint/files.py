"""Finds a model's files, in a folder or on the hub, and reads the small ones."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import CheckpointError

PathLike = str | os.PathLike[str]

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
OVERLAY_SPEC = "spec.json"
OVERLAY_WEIGHTS = "quantized_modules.pt"
MODELSLIM_DESCRIPTION = "quant_model_description.json"
MODELSLIM_STEM = "quant_model_weights"
MODELSLIM_FILES = "quant_model_weight*.safetensors"  # older releases leave out the s
MAX_JSON_BYTES = 64 << 20

# What a model needs beside its config and weights. Code is left behind: we never run it.
SIDE_FILES = (
    "*.json",
    "*.jinja",
    "*.model",
    "*.tiktoken",
    "*.txt",
    "LICENSE*",
    "NOTICE*",
    "additional_chat_templates/*.jinja",
)

MODEL_FILES = (*SIDE_FILES, "model*.safetensors", MODELSLIM_FILES, OVERLAY_WEIGHTS)


def is_overlay(path: Path) -> bool:
    if path.is_file():
        return path.suffix.lower() == ".zip"
    return (path / OVERLAY_WEIGHTS).is_file() and not (path / CONFIG).exists()


def overlay_error(model: PathLike) -> CheckpointError:
    return CheckpointError(
        f"{model} is a Nano overlay, which holds only part of a model. "
        f"Join it with its base model first: vllm-nano convert {model} OUT"
    )


def locate(model: PathLike, revision: str | None = None, patterns: Sequence[str] = MODEL_FILES) -> Path:
    """The folder of `model`, downloaded first if it is a hub name."""
    path = Path(model).expanduser()
    if path.exists():
        return path
    if os.fspath(model).startswith((".", "/", "~")):
        raise CheckpointError(f"{model}: there is no such folder. Check the path.")
    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    try:
        return Path(snapshot_download(os.fspath(model), revision=revision, allow_patterns=list(patterns)))
    except Exception as error:  # the client raises its own errors and its HTTP library's
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{model}: there is no such folder, and the Hugging Face hub did not supply it ({cause}). "
            "Check the spelling, the network and, for a gated model, your login."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"larger than {MAX_JSON_BYTES >> 20} MiB")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}. Give the folder of a Hugging Face model.") from error
    except (ValueError, RecursionError) as error:
        raise unreadable(path, f"not valid JSON ({error})") from error
    if not isinstance(content, dict):
        raise unreadable(path, "not a JSON object")
    return content


def unreadable(path: Path, cause: str) -> CheckpointError:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            return CheckpointError(f"{path}: a Git LFS pointer, not the file itself. Run `git lfs pull` there.")
    return CheckpointError(f"{path}: {cause}. Download or copy the file again.")


def weight_files(folder: Path, stem: str = "model") -> list[Path]:
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if not index.exists():
        if not single.is_file():
            raise CheckpointError(
                f"{folder}: there is no {single.name} or {index.name}. Only safetensors weights are read: "
                "download them, or save the model again with `save_pretrained`."
            )
        return [single]
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise unreadable(index, "weight_map must map tensor names to file names")
    names = sorted(set(weight_map.values()))
    for name in names:
        if Path(name).name != name or len(name) > 255:
            raise unreadable(index, f"weight_map names {name!r:.300}, which is outside the folder")
        if not (folder / name).is_file():
            raise CheckpointError(f"{folder / name}: {index.name} lists this shard, but it is missing. Download it.")
    return [folder / name for name in names]


def side_files(folder: Path) -> list[Path]:
    found = {path for pattern in SIDE_FILES for path in folder.glob(pattern) if path.is_file()}
    rewritten = (CONFIG, MODELSLIM_DESCRIPTION)  # the second would make vllm-ascend take the model for its own kind
    return sorted(path for path in found if path.name not in rewritten and not path.name.endswith(".index.json"))
