"""How a model's last states become an embedding: by its sentence-transformers modules, if it has them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..checkpoint.io import files
from ..checkpoint.io.tensor_files import TensorFiles
from ..checkpoint.io.weight_files import weight_files
from ..checkpoint.read.reader import Checkpoint
from ..errors import CheckpointError

Step = Callable[[torch.Tensor], torch.Tensor]
_MODES: dict[str, Step] = {
    "cls": lambda states: states[0],
    "mean": lambda states: states.mean(0),
    "lasttoken": lambda states: states[-1],
}
_ACTIVATIONS: dict[str, Step] = {"Tanh": torch.tanh, "Identity": torch.clone}


class Pooling:
    def __init__(self, model: Checkpoint) -> None:
        """Their folders' numbers give the modules' order. Normalizing changes no cosine, so it is left out."""
        is_listed = (model.folder / "modules.json").is_file()
        poolings, layers = (sorted(model.folder.glob(f"[0-9]_{kind}")) * is_listed for kind in ("Pooling", "Dense"))
        self._modes = [_pooling(poolings[0])] if poolings else list(_MODES.values())
        self._layers = list(map(_dense, layers))
        if not poolings and model.manifest.architecture.kind == "decoder":
            self._modes.reverse()

    def __call__(self, states: Sequence[torch.Tensor], like: torch.Tensor | None = None) -> torch.Tensor:
        """Where the files name no mode, vLLM's depends on its class. The first embeddings `like` ours then tell it."""
        results = [self._embed(mode, states) for mode in self._modes]
        if like is None or like.shape != results[0].shape:
            return results[0]
        nearness = [float(torch.cosine_similarity(result, like).mean()) for result in results]
        best = nearness.index(max(nearness))
        self._modes = [self._modes[best]]
        return results[best]

    def _embed(self, mode: Step, states: Sequence[torch.Tensor]) -> torch.Tensor:
        vectors = torch.stack([mode(text) for text in states])
        for layer in self._layers:
            vectors = layer(vectors)
        return vectors


def _pooling(folder: Path) -> Step:
    config = files.read_json(folder / files.CONFIG)
    chosen = [key for key, value in config.items() if value is True] + [f"pooling_mode_{config.get('pooling_mode')}"]
    for mode, step in _MODES.items():
        if {f"pooling_mode_{mode}{ending}" for ending in ("", "_token", "_tokens")}.intersection(chosen):
            return step
    raise CheckpointError(f"{folder / files.CONFIG}: pooling_mode: only {', '.join(_MODES)} can be judged.")


def _dense(folder: Path) -> Step:
    name = str(files.read_json(folder / files.CONFIG).get("activation_function", "Identity")).rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise CheckpointError(f"{folder / files.CONFIG}: activation_function: only Tanh and Identity can be judged.")
    tensors = TensorFiles(weight_files(folder))
    parts = {key.removeprefix("linear."): tensors.read(key).float() for key in tensors.headers}
    return lambda x: _ACTIVATIONS[name](torch.nn.functional.linear(x, parts["weight"], parts.get("bias")))
