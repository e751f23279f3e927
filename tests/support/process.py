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
        arguments["enforce_eager"] = False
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
    from .engine import served_logprobs

    torch.save(served_logprobs(sys.argv[1], **json.loads(sys.argv[3])), sys.argv[2])
