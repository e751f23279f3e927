"""Mean KL from a float model over the first 4,096 tokens of a text."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from vllm_nano_plugin.checkpoint.read.reader import Checkpoint
from vllm_nano_plugin.corpus.samples import read_samples
from vllm_nano_plugin.corpus.tokens import WINDOW_TOKENS, load_tokenizer, model_windows
from vllm_nano_plugin.numerics.divergence import token_kl
from vllm_nano_plugin.reference.streamed import streamed_model
from vllm_nano_plugin.serving.offline.scorer import EngineScorer

TOKENS = 4096


class Judge:
    def __init__(self, source: Checkpoint, text: Path, saved_logits: Path) -> None:
        windows = model_windows(source, load_tokenizer(source.folder), read_samples(text), TOKENS)
        self._rows = list(windows)
        if not saved_logits.exists():
            network = streamed_model(source)
            save_file({"logits": torch.stack([network(row[None, :-1]).logits[0] for row in self._rows])}, saved_logits)
        self._expected = load_file(saved_logits)["logits"]

    def kl(self, predictions: Callable[[torch.Tensor], torch.Tensor]) -> float:
        """`predictions` gives the logits of a row's tokens after the first."""
        means = []
        for row, expected in zip(self._rows, self._expected, strict=True):
            means.append(token_kl(expected, predictions(row)).mean())
        return float(torch.stack(means).mean())

    def kl_in_engine(self, model: Path, dtype: str = "float32", **options: str) -> float:
        settings = {"quantization": "nano_int8", "hf_overrides": {"nano": options}}
        with closing(EngineScorer(str(model), WINDOW_TOKENS, dtype=dtype, **settings)) as engine:
            return self.kl(engine.predictions)
