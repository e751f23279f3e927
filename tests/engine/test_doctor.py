import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from vllm_nano_plugin.cli import app
from vllm_nano_plugin.kernels.cpu import NativeKernel


def test_doctor_checks_this_machine_and_fails_on_a_wrong_kernel(monkeypatch):
    result = CliRunner().invoke(app, ["doctor", "--json", "--quick"])
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and "vllm" in report["versions"]
    assert "outliers" in {check["operation"] for check in report["checks"]}  # the default on a CPU
    assert any(check["fused_microseconds"] and check["unfused_microseconds"] for check in report["checks"])

    if report["checks"][0]["kernel"] != "portable":
        multiply = NativeKernel.multiply
        monkeypatch.setattr(NativeKernel, "multiply", lambda *arguments: 1.1 * multiply(*arguments))
        result = CliRunner().invoke(app, ["doctor", "--quick"])
        assert result.exit_code == 1 and "FAILED" in result.stdout


def test_doctor_lists_the_patches_and_fails_on_a_missing_target(monkeypatch):
    monkeypatch.delattr("vllm.config.model.get_config")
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
    assert len(served) == 3 and all(0 < check["error"] < 0.01 for check in served)
    _, with_float_cache, with_int8_cache = served
    assert with_int8_cache["error"] != with_float_cache["error"]
    assert {"bfloat16", "weight_only", "dynamic", "dynamic, rotated"} <= {row["mode"] for row in report["timings"]}
