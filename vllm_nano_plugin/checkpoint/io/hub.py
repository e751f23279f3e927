"""The Hugging Face hub. Its client is slow to import, and a folder on the disk does not need it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import CheckpointError

_CACHED_SNAPSHOT = re.compile(r"/models--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})$")


class HubModel(NamedTuple):
    name: str
    commit: str


def download(name: str, revision: str | None, patterns: Sequence[str], cache: Path | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), cache_dir=cache))
    except Exception as error:  # the client raises its own errors and its HTTP library's
        cause = str(error).strip().partition("\n")[0]
        wanted = f"its revision {revision}" if revision else "it"
        raise CheckpointError(
            f"{name}: there is no such folder, and the Hugging Face hub did not supply {wanted} ({cause}). "
            "Check the spelling, the network and, for a gated model, your login."
        ) from error


def tensor_headers(name: str, revision: str | None) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's dtype and shape, from the first bytes of its file. Empty for a model without safetensors."""
    from huggingface_hub import HfApi
    from huggingface_hub.errors import NotASafetensorsRepoError

    try:
        shards = HfApi().get_safetensors_metadata(name, revision=revision).files_metadata.values()
    except NotASafetensorsRepoError:
        return {}
    except Exception as error:  # as in `download`
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"{name}: the hub did not supply its tensors' headers ({cause}). Check the network, or give a folder."
        ) from error
    return {key: (tensor.dtype, tensor.shape) for shard in shards for key, tensor in shard.tensors.items()}


def list_files(name: str, revision: str | None) -> list[str]:
    """Empty if the hub does not answer, as when offline."""
    from huggingface_hub import HfApi

    try:
        return HfApi().list_repo_files(name, revision=revision)
    except Exception:  # as in `download`
        return []


def is_cached(name: str, revision: str | None, file: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    try:
        return isinstance(try_to_load_from_cache(name, file, revision=revision), str)
    except ValueError:  # it is no hub name
        return False


def model_in(folder: Path) -> HubModel | None:
    """Which model a folder of the hub's cache holds."""
    found = _CACHED_SNAPSHOT.search(os.path.abspath(folder))
    return HubModel(found["name"].replace("--", "/"), found["commit"]) if found else None
