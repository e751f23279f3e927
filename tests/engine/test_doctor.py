import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from vllm_nano_plugin.bench.kernel_checks import TOKEN_COUNTS, check_kernel
from vllm_nano_plugin.bench.model_timing import time_model
from vllm_nano_plugin.bench.workloads import Decode, Prefill
from vllm_nano_plugin.cli import app
from vllm_nano_plugin.cli.doctor import print_model_timings
from vllm_nano_plugin.kernels.base import LayerConfig
from vllm_nano_plugin.kernels.portable import PortableKernel
from vllm_nano_plugin.serving.backends import current_backend

from ..support.models import ROTATABLE


def test_doctor_checks_this_machine():
    result = CliRunner().invoke(app, ["doctor", "--json", "--quick"])
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and "vllm" in report["versions"]
    assert "outliers" in {check["operation"] for check in report["checks"]}  # the default on a CPU
    assert any(check["fused_microseconds"] and check["unfused_microseconds"] for check in report["checks"])


@pytest.mark.parametrize(
    ("is_hit", "case"),
    [
        (lambda config, out: len(out) == 1, "with 1 tokens"),
        (lambda config, out: len(out) > 256, "with 300 tokens"),
        (lambda config, out: config.rows == 896, "4, 3, 2 bits"),
    ],
)
def test_a_fault_in_one_token_of_one_branch_is_found(is_hit, case):
    class Faulty(PortableKernel):
        def linear(self, layer, x, bias):
            out = super().linear(layer, x, bias)
            out[-1] *= 1.1 if is_hit(self.config, out) else 1
            return out

    config, cpu = LayerConfig(256, 256, torch.bfloat16, "cpu", "weight_only"), torch.device("cpu")
    check, _ = check_kernel(current_backend(), Faulty, config, cpu, TOKEN_COUNTS)
    assert not check.passed
    assert case in check.failure


def test_doctor_lists_the_patches_and_fails_on_a_missing_target(monkeypatch):
    monkeypatch.delattr("vllm.config.model.get_config")
    monkeypatch.setattr("vllm_nano_plugin.bench.doctor.check_kernel", lambda *_: [])  # the first test has those
    result = CliRunner().invoke(app, ["doctor", "--quick"])
    assert (
        result.exit_code == 1 and "vllm.config.model:get_config (process; vLLM of any release): FAILED" in result.stdout
    )
    assert "VllmConfig.__post_init__ (process; vLLM of any release): ok" in result.stdout


@pytest.mark.slow
def test_doctor_serves_a_model_and_times_each_mode():
    command = [sys.executable, "-m", "vllm_nano_plugin", "doctor", "--json"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    served = [check for check in report["checks"] if check["operation"].startswith("engine")]
    assert len(served) == 4 and all(0 < check["error"] < 0.01 for check in served)
    _, with_float_cache, with_int8_cache, _ = served
    assert with_int8_cache["error"] != with_float_cache["error"]
    assert {"bfloat16", "weight_only", "dynamic", "dynamic, rotated"} <= {row["mode"] for row in report["timings"]}


@pytest.mark.slow
def test_our_default_is_timed_beside_16_bits_and_the_vendors_w8a8(capsys):
    sizes = ROTATABLE | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 256}
    timings = list(time_model("tiny", sizes, "cpu", [Decode(2, 4), Prefill(32)], enforce_eager=True))
    assert [list(timing.rates) for timing in timings] == [["nano_int8", "16 bits", "vendor's W8A8"]] * 2
    print_model_timings(timings)
    assert "vendor's W8A8" in capsys.readouterr().out
