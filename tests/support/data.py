"""Data from outside the repository."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = Path(__file__).parents[3] / "shared"
GOLDEN_CASES = ["int8_tied", "truequant_mix", "packed4", "packed2", "overlay"]


def shared(name):
    path = SHARED / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is not beside this checkout")
    return path


def golden(case, scratch):
    """A servable folder, its token ids and the log-probabilities that the original loaders gave."""
    from vllm_nano_plugin import convert_checkpoint

    folder = shared(f"golden/nano/{case}")
    if case == "overlay":
        convert_checkpoint(folder, scratch / "joined")
        folder = scratch / "joined"
    expected = load_file(shared(f"golden/nano/{case}.expected.safetensors"))
    return folder, expected["input_ids"], expected["logprobs"]
