"""What `evaluate` needs of a model in any runtime, and of each way of judging one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from ..checkpoint.read.reader import Checkpoint
from ..corpus.records import Sample
from ..progress import Progress
from .gate import Figure


class Scorer(Protocol):
    """Each job calls only its own methods. Where a runtime does not tell a logit, that is NaN."""

    network: Any  # None for a model that runs elsewhere

    @property
    def description(self) -> str: ...

    def predictions(self, row: torch.Tensor) -> torch.Tensor:
        """[tokens - 1, vocabulary]: the logits of each token after the first."""

    def greedy(self, ids: torch.Tensor, steps: int) -> torch.Tensor: ...

    def answer(self, image: Any, question: str, steps: int) -> tuple[torch.Tensor, torch.Tensor]:
        """The greedy answer's ids, and the logits that each was chosen from."""

    def embed(self, rows: Sequence[list[int]]) -> torch.Tensor: ...

    def classify(self, rows: Sequence[list[int]]) -> torch.Tensor:
        """Each label's value after vLLM's activation. Turning that off would also change BERT's pooler on 0.23."""

    def rerank(self, query: str, documents: Sequence[str]) -> torch.Tensor: ...

    def transcribe(self, clip: np.ndarray, language: str) -> str: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class Material:
    """What a model is judged on."""

    reference: Checkpoint
    tokenizer: Any
    samples: Callable[[], Iterable[Sample]]
    max_tokens: int | None
    window: int  # the tokens in a window of plain text
    longest: int  # that both models take
    progress: Progress
    images: Sequence[Path] = ()
    recordings: Sequence[Path] = ()
    language: str = "en"


@dataclass(frozen=True)
class Findings:
    figures: Mapping[str, Figure]  # by the name of the limit that each is held against
    rows: list[tuple[str, str]]  # for a table
    details: dict[str, Any] = field(default_factory=dict)  # for JSON and the page


class Judge(Protocol):
    """It reads all its material as it is made, so that a fault there is found before any model starts."""

    job: str
    limits: Sequence[str]
    tokens: int  # in the longest sequence

    def compare(self, exact: Any, judged: Scorer) -> Findings: ...
