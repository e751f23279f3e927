"""Scores a model in a fresh process: for compiled mode, and for engines that start workers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch


def logprobs_in_new_process(model, scratch, compiled=False, environment=None, **arguments):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (environment or {})
    if compiled:
        del environment["TORCH_COMPILE_DISABLE"]
        arguments |= {"enforce_eager": False, "optimization_level": 3}
    out = scratch / "logprobs.pt"
    command = [sys.executable, "-m", __name__, str(model), str(out), json.dumps(arguments)]
    result = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert result.returncode == 0, result.stdout[-6000:]
    return torch.load(out), result.stdout


if __name__ == "__main__":
    from .drafts import acceptance
    from .engine import engine, generate, inspect_models_in_process, score
    from .interpreter import speed_up_tritons_interpreter
    from .models import IDS

    settings = json.loads(sys.argv[3])
    inspect_models_in_process()
    speed_up_tritons_interpreter()
    with engine(sys.argv[1], **settings) as llm:
        if "speculative_config" in settings:  # the result is then the greedy tokens and the acceptance
            outputs = generate(llm, IDS, max_tokens=30, ignore_eos=True)
            torch.save(
                (torch.tensor([output.outputs[0].token_ids for output in outputs]), acceptance(llm)), sys.argv[2]
            )
        else:
            torch.save(score(llm), sys.argv[2])
