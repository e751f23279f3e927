"""The model hub: Hugging Face's or, as in vLLM, ModelScope under `VLLM_USE_MODELSCOPE`.

Their clients are slow to import, and a folder on the disk needs neither.
"""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...errors import CheckpointError

_CACHED_SNAPSHOT = re.compile(r"/models--(?P<name>[\w.-]+)/snapshots/(?P<commit>[0-9a-f]{40})$")


class HubModel(NamedTuple):
    name: str
    commit: str


class PartlyCached(CheckpointError):
    """The hub cannot be reached, and the cache lacks some of the files that were asked for."""


def uses_modelscope() -> bool:
    return os.environ.get("VLLM_USE_MODELSCOPE", "").strip().lower() in ("1", "true")


def download(name: str, revision: str | None, patterns: Sequence[str], cache: Path | None = None) -> Path:
    """Fetch the files of a model that match `patterns`, and return the folder of the cache that has them."""
    from huggingface_hub import constants, snapshot_download

    try:
        fetch: Callable[..., str] = snapshot_download
        if uses_modelscope():
            from modelscope.hub.snapshot_download import snapshot_download as modelscope_download

            fetch = partial(modelscope_download, local_files_only=constants.HF_HUB_OFFLINE)
        return Path(fetch(name, revision=revision, allow_patterns=list(patterns), cache_dir=cache))
    except Exception as error:  # a client raises its own errors and its HTTP library's
        cause = str(error).strip().partition("\n")[0]
        source = "ModelScope" if uses_modelscope() else "the Hugging Face hub"
        wanted = f"its revision {revision}" if revision else "it"
        kind = PartlyCached if hasattr(error, "snapshot_path") else CheckpointError
        raise kind(
            f"{name}: there is no such folder, and {source} did not supply {wanted} ({cause}). "
            "Check the spelling, the network and, for a gated model, your login."
        ) from error


def tensor_headers(name: str, revision: str | None) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's dtype and shape, from the first bytes of its file. Empty for a model without safetensors."""
    if uses_modelscope():  # its client reads no part of a file
        return {}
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
        if uses_modelscope():
            return _list_modelscope_files(name, revision)
        return HfApi().list_repo_files(name, revision=revision)
    except Exception:  # as in `download`
        return []


def _list_modelscope_files(name: str, revision: str | None) -> list[str]:
    from huggingface_hub import constants
    from modelscope.hub.api import HubApi

    entries = [] if constants.HF_HUB_OFFLINE else HubApi().get_model_files(name, revision=revision, recursive=True)
    return [entry["Path"] for entry in entries if entry.get("Type") != "tree"]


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
