"""Takes a tiny model of every causal type that transformers and vLLM both know through quantizing and serving.

    python -m scripts.sweep_families [MODEL_TYPE ...]

Prints a line of JSON for each type, and then the tally. Exits with 1 if any answer was silently wrong.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from multiprocessing import get_context
from pathlib import Path

import tests.conftest  # noqa: F401 (sets the engine's environment)

# isort: split
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.plugins import load_general_plugins

from tests.support.engine import engine, inspect_models_in_process, score
from tests.support.experts import round_experts
from tests.support.families import engine_settings_for, float_share
from tests.support.models import logprobs, mean_kl, round_rows
from tests.support.tiny import tiny_of_type, with_loud_experts
from vllm_nano_plugin import inspect_checkpoint, load_model, quantize_checkpoint

MAX_KL, MAX_FLOAT_SHARE, SECONDS = 0.004, 0.05, 240
SILENTLY_WRONG_KL, LOSSLESS_KL = 0.02, 1e-5


def on_the_grid(mixture):
    """With weights that int8 rows hold exactly, so that rounding sends no token to another expert."""
    for parameter in mixture.parameters():
        if parameter.ndim == 2:
            q, scale = round_rows(parameter)
            parameter.copy_(q * scale.float()[:, None])
    return round_experts(mixture)


def try_type(model_type, scratch, report):
    """`report` is told each stage before it starts, so that a crash is blamed on the right one."""
    report(stage="making a tiny model")
    model, source, nano = tiny_of_type(model_type), scratch / "float", scratch / "nano"
    exact = logprobs(model)
    model.save_pretrained(source)
    report(experts=any("expert" in name or "moe" in name for name, _ in model.named_parameters()))
    try:  # before any engine, since vLLM's Transformers back end changes transformers' classes
        quantize_checkpoint(source, nano)
        report(reference_kl=mean_kl(exact, logprobs(load_model(nano))))
    except ValueError as error:
        report(refusal=str(error))
    has_int8_experts = nano.exists() and "expert_linear" in inspect_checkpoint(nano).kinds
    if has_int8_experts:
        on_the_grid(with_loud_experts(model)).save_pretrained(scratch / "loud")
        quantize_checkpoint(scratch / "loud", scratch / "loud nano")
        loud_reference = logprobs(load_model(scratch / "loud nano"))
        report(loud_reference_kl=mean_kl(logprobs(model), loud_reference))
    settings = engine_settings_for(model.config)
    report(stage="stock vLLM")
    with engine(source, **settings) as llm:
        stock = score(llm)
    report(stock_kl=mean_kl(exact, stock))
    if not nano.exists():
        return
    report(stage="nano_int8")
    with engine(nano, **settings) as llm:
        served = score(llm)
        report(kl=mean_kl(exact, served), kl_from_stock=mean_kl(stock, served), float_share=float_share(llm))
    with engine(source, quantization="nano_int8", **settings) as llm:
        report(on_load_kl=mean_kl(exact, score(llm)))
    if has_int8_experts:
        with engine(scratch / "loud nano", **settings) as llm:
            report(loud_kl=mean_kl(loud_reference, score(llm)))


def in_child(model_type, scratch):
    def report(**facts):
        with (scratch / "facts").open("a") as file:
            print(json.dumps(facts), file=file)

    with (scratch / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        try_type(model_type, scratch, report)
    except Exception as error:
        report(error=f"{type(error).__name__}: {error}"[:300])
    os._exit(0)


def verdict(facts):
    # Where stock vLLM itself differs from transformers, we must still agree with each of them.
    if not all(facts.get(key, 0) < SILENTLY_WRONG_KL for key in ("reference_kl", "kl_from_stock")):
        return "WRONG"
    if not facts.get("loud_reference_kl", 0) < LOSSLESS_KL:
        return "WRONG"
    if not facts.get("stock_kl", 1) < MAX_KL:
        return "no tiny model" if facts["stage"] == "making a tiny model" else "stock vLLM fails or differs"
    divergences = [facts[key] for key in ("reference_kl", "kl", "on_load_kl", "loud_kl") if key in facts]
    if not all(kl < SILENTLY_WRONG_KL for kl in divergences):
        return "WRONG"
    if len(divergences) < 3 or "error" in facts:
        return "refused"
    if max(divergences) >= MAX_KL:
        return "above the KL limit"
    return "passed" if facts["float_share"] < MAX_FLOAT_SHARE else "too much float"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    arguments = parser.parse_args()
    load_general_plugins()
    inspect_models_in_process()
    import vllm.v1.engine.llm_engine  # so that no child has to
    import vllm.v1.worker.cpu_worker  # noqa: F401

    known = set(ModelRegistry.get_supported_archs())
    types = arguments.types or [name for name, cls in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if cls in known]
    tally = defaultdict(list)
    for model_type in types:
        with tempfile.TemporaryDirectory() as scratch:
            child = get_context("fork").Process(target=in_child, args=(model_type, Path(scratch)))
            child.start()
            child.join(SECONDS)
            child.kill()
            lines = Path(scratch, "facts").read_text().splitlines()
        facts = {key: value for line in lines for key, value in json.loads(line).items()}
        print(json.dumps({"type": model_type, "verdict": verdict(facts)} | facts), flush=True)
        kind = {True: "with experts", False: "dense", None: "unknown"}[facts.get("experts")]
        tally[verdict(facts), kind].append(model_type)
    for (outcome, kind), names in sorted(tally.items()):
        print(f"{outcome}, {kind} ({len(names)}): {' '.join(names)}")
    sys.exit(any(outcome == "WRONG" for outcome, _ in tally))


if __name__ == "__main__":
    main()
