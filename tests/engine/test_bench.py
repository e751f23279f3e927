import json
import subprocess

import pytest

from ..support.models import encode, tiny_model
from ..support.server import BIN


@pytest.mark.slow
def test_bench_compares_a_nano_checkpoint_with_its_float_geometry(tmp_path):
    folder = encode(tiny_model("qwen2"), legacy=True).save(tmp_path / "nano")
    command = [BIN / "vllm-nano", "bench", folder, "--batch", "2", "--prefill", "32", "--enforce-eager", "--json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert [row["workload"] for row in report["results"]] == ["decode, batch 2", "prefill 32"]
    assert all(row["speedup"] == row["nano_int8"]["median"] / row["baseline"]["median"] for row in report["results"])
    assert report["engines"]["nano_int8"]["kernels"] and not report["engines"]["float"]["kernels"]
