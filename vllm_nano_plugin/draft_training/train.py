"""`vllm-nano draft train` as a function."""

import hashlib
import math
import random
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ..checkpoint.io.files import PathLike
from ..checkpoint.read.counts import AnswerCounts
from ..checkpoint.read.draft_head import MAX_MTP_LAYERS, MAX_STREAMS, check_draft_path
from ..checkpoint.read.reader import Checkpoint
from ..checkpoint.write.overwrite import check_target
from ..checkpoint.write.staging import locked_folder, staged_folder
from ..corpus.samples import TextFile
from ..corpus.tokens import load_tokenizer, read_prompts
from ..errors import OptionError, TextError
from ..numerics.devices import best_device
from ..progress import Progress
from ..reference.loader import build_model
from ..reference.modules import widen
from .answers import Answer
from .distill import Distiller
from .module import MtpWrapper
from .phases import Answering, Clock, train
from .storage import write_draft
from .workspace import Workspace

MAX_PROMPTS = 100_000
_HELD_OUT = 32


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
    prompts: PathLike | None = None,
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
    text = None if prompts is None else TextFile(prompts, text_field)
    if text:
        text.check()
    elif text_field:
        raise OptionError("--text-field names a field of --prompts. Give that file, or leave the field out.")
    target, reporter = Checkpoint(model, revision), Progress(progress)
    architecture = target.manifest.architecture
    architecture.require_decoder(model, "a draft head", "Serve it without one.")
    architecture.require_dense(model, "training a draft head")
    architecture.require_lm_head(model, "training a draft head")
    if architecture.attention is None:
        raise OptionError(f"{model}: a draft head shares its target's KV cache, and needs attention of one size.")
    destination = check_target(out, overwrite, [target.folder, *target.input_files, *filter(None, [prompts])])
    check_draft_path(destination)
    tokenizer = load_tokenizer(target.folder)
    rows = _shuffled_prompts(target, tokenizer, text) if text else None
    settings = _Settings(num_mtp_layers, hc_mult, draft_vocab, unroll, max_answer_tokens, steps)
    first_layer = (target.tensors.read(name) for name in target.names if architecture.layer_of(name) == 0)
    inputs = hashlib.sha256(repr((rows, [float(tensor.double().sum()) for tensor in first_layer])).encode()).hexdigest()

    with locked_folder(destination.with_name(f".{destination.name}.training")) as folder:
        workspace = Workspace(folder, asdict(settings) | {"inputs": inputs})
        device = best_device()
        network = widen(build_model(target, torch.float32 if device.type == "cpu" else torch.bfloat16))
        reporter.say(f"Working on the {device.type}; a killed run resumes from {folder}")
        clock = Clock(math.inf if steps else 60 * minutes)
        answering = Answering(target, network.to(device), tokenizer, workspace, clock, reporter, max_answer_tokens)
        with closing(answering):
            answers = answering.run(rows, steps)
        answers = [answer for answer in answers if len(answer.ids) > answer.prompt_length]
        held_out = min(_HELD_OUT, max(1, len(answers) // 10))
        vocabulary = _likeliest_tokens(answers[held_out:], target, draft_vocab)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            distiller = Distiller(MtpWrapper(network, num_mtp_layers, hc_mult, vocabulary), answers[held_out:], unroll)
        updates = train(distiller, answers[:held_out], steps, workspace, clock, reporter)
        acceptance = distiller.acceptance(answers[:held_out])
        unseen = torch.cat([held.ids[held.prompt_length :] for held in answers[:held_out]])
        coverage = float(torch.isin(unseen, torch.tensor(vocabulary)).float().mean()) if vocabulary else 1.0
        texts = ((answer.ids.numpy(), answer.prompt_length) for answer in answers[held_out:])
        counts = AnswerCounts.of(texts, architecture.vocabulary_size)
        with staged_folder(out, overwrite) as staged:
            counts.write(staged)
            write_draft(staged, distiller.wrapper, target)
            target.snapshot.require_unchanged()
        workspace.remove()
    return DraftResult(len(answers) - held_out, updates, acceptance, coverage)


def _shuffled_prompts(target: Checkpoint, tokenizer: Any, text: TextFile) -> list[list[int]]:
    rows = read_prompts(target, tokenizer, text, MAX_PROMPTS)
    if len(rows) < 2:
        raise TextError(f"{text.path}: there is only one distinct prompt, and one is held out. Give a few thousand.")
    random.Random(0).shuffle(rows)
    return rows


def _likeliest_tokens(answers: list[Answer], target: Checkpoint, count: int | None) -> list[int] | None:
    size = target.manifest.architecture.vocabulary_size
    if not count or count >= size:
        return None
    # Among tokens never seen, tokenizers number the commoner first.
    seen = torch.cat([answer.ids for answer in answers]).bincount(minlength=size)
    return sorted(seen.argsort(descending=True, stable=True)[:count].tolist())
