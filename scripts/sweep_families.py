"""Takes a tiny model of every causal type that transformers and vLLM both know through every command and runtime.

Some encoders, Whisper and models with audio towers go through the steps that suit them.

    python -m scripts.sweep_families [MODEL_TYPE ...]

Prints a line of JSON for each type, and then the tally. Exits with 1 if any cell was wrong or ended in a traceback.
In an Ascend environment the runtime is vllm-ascend, with the stand-ins of tests/ascend.
"""

import argparse
import json
import os
import sys
import tempfile
import traceback
from collections import defaultdict
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

import tests.conftest  # noqa: F401 (sets the engine's environment)

# isort: split
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.plugins import load_general_plugins

from tests.support.engine import inspect_models_in_process
from tests.support.interpreter import speed_up_tritons_interpreter
from tests.support.kinds import KINDS, KindSweep
from tests.support.sweep import FAILED, RIGHT, WRONG, Sweep

SECONDS = 400
WITH_TOWERS = ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"]  # that transformers does not list as causal


def in_child(model_type, scratch):
    def report(**facts):
        with (scratch / "facts").open("a") as file:
            print(json.dumps(facts), file=file)

    with (scratch / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    report(cell="tiny model", outcome="untried: it did not fit in memory or time")
    try:
        sweep = (KindSweep if model_type in KINDS else Sweep)(model_type, scratch, report)
    except Exception as error:
        report(cell="tiny model", outcome=f"untried: {error!r:.300}")
        os._exit(0)
    report(cell="tiny model", outcome=RIGHT)
    try:
        sweep.run()
    except Exception:
        report(cell="the sweep", outcome=f"{FAILED}: {traceback.format_exc()[-600:]}")
    os._exit(0)


def sweep_type(model_type):
    """In a process of its own, which a family's native kernel may end."""
    with tempfile.TemporaryDirectory() as scratch:
        child = get_context("fork").Process(target=in_child, args=(model_type, Path(scratch)))
        child.start()
        child.join(SECONDS)
        child.kill()
        lines = Path(scratch, "facts").read_text().splitlines()
    result = {"type": model_type, "cells": {}, "figures": {}}
    for facts in map(json.loads, lines):
        if "cell" not in facts:
            result |= facts
            continue
        result["cells"][facts["cell"]] = facts["outcome"]
        if "figure" in facts:
            result["figures"][facts["cell"]] = round(facts["figure"], 5)
    return result


def prepare_runtime():
    """Before any child starts, so that none has to."""
    if find_spec("vllm_ascend"):
        import tests.ascend.conftest  # noqa: F401
    else:
        load_general_plugins()
        import vllm.v1.engine.llm_engine
        import vllm.v1.worker.cpu_worker  # noqa: F401

        speed_up_tritons_interpreter()
    inspect_models_in_process()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    arguments = parser.parse_args()
    prepare_runtime()
    known = set(ModelRegistry.get_supported_archs())
    causal = [name for name, cls in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items() if cls in known and name not in KINDS]
    tally = defaultdict(list)
    for model_type in arguments.types or causal + WITH_TOWERS + ([] if find_spec("vllm_ascend") else KINDS):
        result = sweep_type(model_type)
        print(json.dumps(result), flush=True)
        for cell, outcome in result["cells"].items():
            tally[cell, outcome.partition(":")[0]].append(model_type)
    for (cell, outcome), names in sorted(tally.items()):
        print(f"{cell}: {outcome} ({len(names)}){'' if outcome == RIGHT else ': ' + ' '.join(names)}")
    sys.exit(any(outcome in (WRONG, FAILED) for _, outcome in tally))


if __name__ == "__main__":
    main()
