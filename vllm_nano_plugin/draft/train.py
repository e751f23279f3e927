"""`vllm-nano draft train` as a function."""

import hashlib
import math
import random
import time
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..checkpoint.draft import MAX_MTP_LAYERS, MAX_STREAMS, check_draft_path
from ..checkpoint.files import PathLike
from ..checkpoint.inventory import attention_sizes
from ..checkpoint.overwrite import check_target
from ..checkpoint.reader import Checkpoint
from ..checkpoint.staging import locked_folder, staged_folder
from ..corpus.samples import TextFile
from ..corpus.tokens import load_tokenizer, read_prompts
from ..errors import OptionError, TextError
from ..numerics.devices import best_device
from ..progress import Progress, time_left
from ..reference.loader import build_model
from ..reference.modules import widen
from .answers import Answer, answer
from .distill import Distiller
from .module import MtpWrapper
from .storage import write_draft
from .workspace import Workspace

MAX_PROMPTS = 100_000
_BATCH, _HELD_OUT = 96, 32
_CACHE_BYTES = 4 << 30
_ANSWERING_SHARE = 0.5
_SAVE_SECONDS = 30


@dataclass(frozen=True)
class DraftResult:
    answers: int
    updates: int
    acceptance: list[float]  # on held-out prompts: the share of drafts that are right up to each position
    coverage: float  # the share of their answers' tokens that the head can propose


@dataclass(frozen=True)
class _Settings:
    num_mtp_layers: int
    hc_mult: int
    draft_vocab: int | None
    unroll: int
    max_answer_tokens: int
    steps: int | None


def train_draft(
    model: PathLike,
    out: PathLike,
    prompts: PathLike,
    *,
    revision: str | None = None,
    text_field: str | None = None,
    minutes: float = 60,
    steps: int | None = None,
    num_mtp_layers: int = 1,
    hc_mult: int = 1,
    draft_vocab: int | None = None,
    unroll: int = 3,
    max_answer_tokens: int = 192,
    overwrite: bool = False,
    progress: bool = False,
) -> DraftResult:
    """Distil a draft head from `model` on its own answers. The arguments are the command's options."""
    if not (
        0 < minutes < math.inf and 1 <= num_mtp_layers <= min(unroll, MAX_MTP_LAYERS) and 1 <= hc_mult <= MAX_STREAMS
    ):
        raise OptionError(
            f"--minutes must be positive, --hc-mult from 1 to {MAX_STREAMS}, "
            f"and --num-mtp-layers from 1 to {MAX_MTP_LAYERS} and at most --unroll."
        )
    text = TextFile(prompts, text_field)
    text.check()
    target, reporter = Checkpoint(model, revision), Progress(progress)
    architecture = target.manifest.architecture
    architecture.require_dense(model, "training a draft head")
    architecture.require_head(model, "training a draft head")
    if architecture.attention is None:
        raise OptionError(f"{model}: a draft head shares its target's KV cache, and needs attention of one size.")
    destination = check_target(out, overwrite, [target.folder, *target.input_files, prompts])
    check_draft_path(destination)
    tokenizer = load_tokenizer(target.folder)
    rows = read_prompts(target, tokenizer, text, MAX_PROMPTS)
    if len(rows) < 2:
        raise TextError(f"{prompts}: there is only one distinct prompt, and one is held out. Give a few thousand.")
    random.Random(0).shuffle(rows)
    settings = _Settings(num_mtp_layers, hc_mult, draft_vocab, unroll, max_answer_tokens, steps)
    first_layer = (target.tensors.read(name) for name in target.names if architecture.layer_of(name) == 0)
    inputs = hashlib.sha256(repr((rows, [float(tensor.double().sum()) for tensor in first_layer])).encode()).hexdigest()

    with locked_folder(destination.with_name(f".{destination.name}.training")) as folder:
        workspace = Workspace(folder, asdict(settings) | {"inputs": inputs})
        device = best_device()
        network = widen(build_model(target, torch.float32 if device.type == "cpu" else torch.bfloat16))
        reporter.say(f"Working on the {device.type}; a killed run resumes from {folder}")
        run = _Run(network.to(device), workspace, settings, math.inf if steps else 60 * minutes, reporter)
        answers = run.answer(rows, {tokenizer.eos_token_id, *_as_list(network.generation_config.eos_token_id)})
        held_out = min(_HELD_OUT, max(1, len(answers) // 10))
        vocabulary = _likeliest_tokens(answers[held_out:], target, draft_vocab)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            distiller = Distiller(MtpWrapper(network, num_mtp_layers, hc_mult, vocabulary), answers[held_out:], unroll)
        updates = run.train(distiller, answers[:held_out])
        acceptance = distiller.acceptance(answers[:held_out])
        unseen = torch.cat([held.ids[held.prompt_length :] for held in answers[:held_out]])
        coverage = float(torch.isin(unseen, torch.tensor(vocabulary)).float().mean()) if vocabulary else 1.0
        with staged_folder(out, overwrite) as staged:
            write_draft(staged, distiller.wrapper, target)
            target.snapshot.require_unchanged()
        workspace.remove()
    return DraftResult(len(answers) - held_out, updates, acceptance, coverage)


def _as_list(tokens: int | list[int] | None) -> list[Any]:
    return tokens if isinstance(tokens, list) else [tokens]


def _likeliest_tokens(answers: list[Answer], target: Checkpoint, count: int | None) -> list[int] | None:
    size = target.manifest.architecture.vocabulary_size
    if not count or count >= size:
        return None
    # Among tokens never seen, tokenizers number the commoner first.
    seen = torch.cat([answer.ids for answer in answers]).bincount(minlength=size)
    return sorted(seen.argsort(descending=True, stable=True)[:count].tolist())


class _Run:
    """The two phases, on a clock that goes on from where a killed run last saved."""

    def __init__(self, network: Any, workspace: Workspace, settings: _Settings, seconds: float, progress: Progress):
        self._network, self._workspace, self._settings = network, workspace, settings
        self._seconds, self._say = seconds, progress.say
        self._set_clock(0)

    def _set_clock(self, seconds: float) -> None:
        self._origin = time.monotonic() - seconds

    @property
    def _clock(self) -> float:
        return time.monotonic() - self._origin

    def answer(self, prompts: list[list[int]], stop_tokens: set[int]) -> list[Answer]:
        def out_of_time() -> bool:
            return self._clock > _ANSWERING_SHARE * self._seconds

        answers: list[Answer] = []
        while len(answers) < len(prompts):
            start = len(answers)
            if not self._workspace.has_answers(start):
                if answers and (out_of_time() or self._workspace.has("state")):
                    break
                batch, limit = self._batch(prompts[start : start + _BATCH]), self._settings.max_answer_tokens
                self._workspace.save_answers(
                    start, answer(self._network, batch, stop_tokens, limit, out_of_time), self._clock
                )
            saved, seconds = self._workspace.load_answers(start)
            answers += saved
            self._set_clock(seconds)
            left = min(seconds * (len(prompts) / len(answers) - 1), _ANSWERING_SHARE * self._seconds - seconds)
            self._say(f"The target has answered {len(answers)} of {len(prompts)} prompts, {time_left(left)}")
        return answers

    def _batch(self, prompts: list[list[int]]) -> list[list[int]]:
        """As many of these as the cache has room for, and fewer on a short budget."""
        config, tokens = (
            self._network.config.get_text_config(),
            max(map(len, prompts)) + self._settings.max_answer_tokens,
        )
        sizes = attention_sizes(config)
        assert sizes
        width = sizes.kv_heads * sizes.head_dim
        size = _CACHE_BYTES // (2 * config.num_hidden_layers * width * tokens * self._network.dtype.itemsize)
        return prompts[: max(2, min(size, _BATCH if self._seconds > 240 else _BATCH // 4))]

    def train(self, distiller: Distiller, held_out: list[Answer]) -> int:
        predictor, begin, updates = distiller.wrapper.predictor, self._clock, 0
        if self._workspace.has("state"):
            saved = self._workspace.load("state")
            predictor.load_state_dict(saved["weights"])
            distiller.optimizer.load_state_dict(saved["optimizer"])
            updates = saved["updates"]
            self._set_clock(saved["seconds"])
            self._say(f"Resuming after {updates} updates")
        steps, last_save = self._settings.steps, self._clock
        end = max(self._seconds, begin + self._seconds / 4)  # a slow first batch must leave time to train
        while (done := updates / steps if steps else (self._clock - begin) / (end - begin)) < 1:
            distiller.update(updates, done)
            updates += 1
            if updates == 1 or self._clock > last_save + _SAVE_SECONDS:
                state = {"weights": predictor.state_dict(), "optimizer": distiller.optimizer.state_dict()}
                self._workspace.save("state", state | {"updates": updates, "seconds": self._clock})
                shares = ", ".join(f"{share:.0%}" for share in distiller.acceptance(held_out[:8]))
                left = (self._clock - begin) * (steps / updates - 1) if steps else end - self._clock
                self._say(f"{updates} updates, {time_left(left)}: held-out acceptance by position {shares}")
                last_save = self._clock
        return updates
