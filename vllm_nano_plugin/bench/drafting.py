"""`vllm-nano bench --draft`: acceptance and single-stream speed for each draft length, on the user's prompts."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

import torch

from ..checkpoint import files
from ..checkpoint.draft import open_draft
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import QUANT_METHOD
from ..corpus.samples import TextFile
from ..corpus.tokens import load_tokenizer, read_prompts
from ..progress import Progress
from ..serving.engine import sampling
from .process import EngineProcess
from .rounds import Rate

MAX_ANSWER_TOKENS = 128
_TURN_TOKENS = 16
_LEAST_SPEEDUP = 1.05
_PLAIN = "no drafting"
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}


class _Timing(NamedTuple):
    tokens: int
    seconds: float


@dataclass(frozen=True)
class DraftTrial:
    name: str
    tokens_a_second: Rate  # over the prompts
    speedup: float  # of all the answers together
    acceptance: list[float]  # the share of drafts accepted up to each position


@dataclass(frozen=True)
class DraftReport:
    model: str
    prompts: int
    results: list[DraftTrial]
    recommended_length: int  # 0 if drafting does not pay


def measure_drafting(
    model: files.PathLike,
    draft: files.PathLike,
    prompts: TextFile,
    count: int,
    lengths: Sequence[int],
    options: dict[str, Any],
    revision: str | None = None,
    **engine: Any,
) -> DraftReport:
    prompts.check()
    target, folder, progress = Checkpoint(model, revision), files.locate(draft), Progress(True)
    open_draft(folder, target)
    tokenizer = load_tokenizer(target.folder)
    rows = read_prompts(target, tokenizer, prompts, count)
    heads = {f"mtp, length {n}": {"method": "mtp", "model": str(folder), "num_speculative_tokens": n} for n in lengths}
    tokens = max(map(len, rows)) + MAX_ANSWER_TOKENS + max(*lengths, 3) + 1
    engine |= {
        "tokens": tokens,
        "quantization": QUANT_METHOD,
        "hf_overrides": {"nano": options},
        "disable_log_stats": False,
    }
    with ExitStack() as stack:
        engines = {}
        for name, config in {_PLAIN: None, "n-gram": _NGRAM, **heads}.items():
            progress.say(f"Starting {name}")
            engines[name] = stack.enter_context(EngineProcess(str(target.folder), speculative_config=config, **engine))
        warm_up = {name: process.run(_draft_counts) for name, process in engines.items()}
        runs: dict[str, list[_Timing]] = {name: [] for name in engines}
        for row in progress.track(rows, "Measuring", len(rows)):
            for name, timing in _answer_in_turns(engines, row, tokenizer.eos_token_id).items():
                runs[name].append(timing)
        results = []
        for name, process in engines.items():
            drafts, *accepted = (
                now - then for now, then in zip(process.run(_draft_counts), warm_up[name], strict=True)
            )
            speedup = _overall_rate(runs[name]) / (_overall_rate(runs[_PLAIN]) or 1)
            results.append(DraftTrial(name, _rate(runs[name]), speedup, [hits / max(1, drafts) for hits in accepted]))
    speedups = {length: result.speedup for length, result in zip(lengths, results[2:], strict=True)}
    return DraftReport(str(model), len(rows), results, best_length(speedups))


def best_length(speedups: dict[int, float]) -> int:
    """0 if no length gains more than the noise of measuring."""
    best = max(speedups, key=speedups.__getitem__)
    return best if speedups[best] >= _LEAST_SPEEDUP else 0


def _answer_in_turns(engines: dict[str, EngineProcess], prompt: list[int], end_of_text: int) -> dict[str, _Timing]:
    """The tokens after the first, and their time. Short turns let a shared machine's slow spells hit all alike."""
    made = {name: process.run(partial(_begin, prompt, end_of_text)) for name, process in engines.items()}
    first, seconds = dict(made), dict.fromkeys(engines, 0.0)
    for goal in range(_TURN_TOKENS, MAX_ANSWER_TOKENS + 1, _TURN_TOKENS):
        for name, process in engines.items():
            made[name], taken = process.run(partial(_advance, made[name], goal))
            seconds[name] += taken
    return {name: _Timing(made[name] - first[name], seconds[name]) for name in engines}


def _begin(prompt: list[int], end_of_text: int, llm: Any) -> int:
    """Going on past the end of the text would reward repetition."""
    parameters = sampling(MAX_ANSWER_TOKENS, stop_token_ids=[end_of_text])
    llm.llm_engine.add_request(uuid4().hex, {"prompt_token_ids": prompt}, parameters)
    return _advance(0, 1, llm).tokens


def _advance(made: int, goal: int, llm: Any) -> _Timing:
    """Step until the answer, which has `made` tokens, ends or has `goal`."""
    engine, start = llm.llm_engine, time.perf_counter()
    while made < goal and engine.has_unfinished_requests():
        made = max([made, *(len(output.outputs[0].token_ids) for output in engine.step())])
    if torch.accelerator.is_available():  # vLLM may have queued the next step
        torch.accelerator.synchronize()
    return _Timing(made, time.perf_counter() - start)


def _rate(answers: list[_Timing]) -> Rate:
    return Rate.of([tokens / seconds for tokens, seconds in answers if tokens] or [0.0])


def _overall_rate(answers: list[_Timing]) -> float:
    return sum(answer.tokens for answer in answers) / sum(answer.seconds for answer in answers)


def _draft_counts(llm: Any) -> list[int]:
    """From vLLM's own metrics: the drafts, then how many were accepted at each position."""
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()}
    return [metrics["drafts"].value, *metrics["accepted_tokens_per_pos"].values] if "drafts" in metrics else [0]
