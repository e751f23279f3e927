"""`vllm-nano bench --draft`: acceptance and single-stream speed for each draft length, on the user's prompts."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from ..checkpoint import files
from ..checkpoint.draft import open_draft
from ..checkpoint.reader import Checkpoint
from ..checkpoint.schema import QUANT_METHOD
from ..corpus.tokens import load_tokenizer, read_prompts
from ..progress import Progress
from ..serving.engine import sampling
from .process import EngineProcess
from .rounds import Rate

MAX_ANSWER_TOKENS = 128
_PLAIN = "no drafting"
_NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 2, "prompt_lookup_max": 4}


@dataclass(frozen=True)
class DraftTrial:
    name: str
    tokens_a_second: Rate  # over the prompts
    speedup: float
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
    prompts: files.PathLike,
    count: int,
    lengths: Sequence[int],
    options: dict[str, Any],
    **engine: Any,
) -> DraftReport:
    target, folder, progress = Checkpoint(model), files.locate(draft), Progress(True)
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
        runs: dict[str, list[tuple[int, float]]] = {name: [] for name in engines}
        for row in progress.track(rows, "Measuring", len(rows)):
            for name, process in engines.items():
                runs[name].append(process.run(partial(_answer, row, tokenizer.eos_token_id)))
        rates = {name: _rate(answers) for name, answers in runs.items()}
        results = []
        for name, process in engines.items():
            drafts, *accepted = (
                now - then for now, then in zip(process.run(_draft_counts), warm_up[name], strict=True)
            )
            speedup = rates[name].median / (rates[_PLAIN].median or 1)
            results.append(DraftTrial(name, rates[name], speedup, [hits / max(1, drafts) for hits in accepted]))
    speedups = {0: 1.0} | {length: result.speedup for length, result in zip(lengths, results[2:], strict=True)}
    return DraftReport(str(model), len(rows), results, max(speedups, key=speedups.__getitem__))


def _answer(prompt: list[int], end_of_text: int, llm: Any) -> tuple[int, float]:
    """The tokens after the first, and their time. Going on past the end would reward repetition."""
    engine, moments = llm.llm_engine, []
    engine.add_request(
        uuid4().hex, {"prompt_token_ids": prompt}, sampling(MAX_ANSWER_TOKENS, stop_token_ids=[end_of_text])
    )
    while engine.has_unfinished_requests():
        moments += [(len(output.outputs[0].token_ids), time.perf_counter()) for output in engine.step()]
    return moments[-1][0] - moments[0][0], moments[-1][1] - moments[0][1]


def _rate(answers: list[tuple[int, float]]) -> Rate:
    return Rate.of([tokens / seconds for tokens, seconds in answers if tokens] or [0.0])


def _draft_counts(llm: Any) -> list[int]:
    """From vLLM's own metrics: the drafts, then how many were accepted at each position."""
    metrics = {metric.name.removeprefix("vllm:spec_decode_num_"): metric for metric in llm.get_metrics()}
    return [metrics["drafts"].value, *metrics["accepted_tokens_per_pos"].values] if "drafts" in metrics else [0]
