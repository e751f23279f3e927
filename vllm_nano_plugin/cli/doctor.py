import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from .common import AsJson, print_json, print_table

if TYPE_CHECKING:
    from ..bench.doctor import Diagnosis
    from ..bench.model_timing import ModelTiming


def doctor(
    as_json: AsJson = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Check the kernels and patches only: no engine and no timing.")
    ] = False,
) -> None:
    """Check each kernel and a tiny model's answers on the real device, and time our default against its peers."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    import torch

    from ..bench.doctor import diagnose
    from ..serving.backends import current_backend

    backend = current_backend()
    device = torch.device(backend.device_type)
    diagnosis = diagnose(backend, device)
    if not quick:
        from ..bench.engine_check import check_engine
        from ..bench.layer_timing import time_modes
        from ..bench.model_timing import models_for, time_model

        can_be_timed = all(check.failure is None for check in diagnosis.checks)
        timings = list(time_modes(backend, device)) if can_be_timed else []
        diagnosis = replace(diagnosis, checks=[*diagnosis.checks, *check_engine(backend)], timings=timings)
        if can_be_timed and device.type != "cpu":  # a CPU would take many minutes, and has `bench`
            _, memory = torch.get_device_module(device).mem_get_info()
            rows = [row for name, sizes in models_for(memory).items() for row in time_model(name, sizes, device.type)]
            diagnosis = replace(diagnosis, model_timings=rows)
    (print_json if as_json else _print)(diagnosis)
    if not all(check.passed for check in diagnosis.checks) or any(patch.failure for patch in diagnosis.patches):
        raise typer.Exit(1)


def _print_patches(diagnosis: "Diagnosis") -> None:
    print("Patches to vLLM:")
    for patch in diagnosis.patches:
        state = f"FAILED {patch.failure}" if patch.failure else "ok" if patch.is_needed else "not needed here"
        print(f"  {patch.target} ({patch.scope}; vLLM {patch.releases or 'of any release'}): {state}")
        if patch.is_needed:
            print(f"    Why: {patch.reason}\n    To drop it: {patch.exit}")


def print_model_timings(timings: "list[ModelTiming]") -> None:
    rows = []
    for timing in timings:
        ours = timing.rates.get("nano_int8")
        for engine, rate in timing.rates.items():
            ratio = f"{ours.median / rate.median:.2f}" if ours else ""
            rows.append([timing.model, timing.workload, engine, str(rate), ratio])
    print_table(["model", "workload", "engine", "tokens a second", "our speed over it"], rows)


def _print(diagnosis: "Diagnosis") -> None:
    print(", ".join(f"{name} {version}" for name, version in diagnosis.versions.items()))
    print(f"Device: {diagnosis.device}")
    print("Default kernels: " + ", ".join(f"{layers}: {kernel}" for layers, kernel in diagnosis.chosen.items()))
    for reason in diagnosis.declined:
        print(f"Not checked: {reason}")
    _print_patches(diagnosis)
    print_table(
        ["kernel", "dtype", "operation", "error", "result", "fused, us", "unfused, us"],
        (
            [
                check.kernel,
                check.dtype,
                check.operation,
                "" if check.error is None else f"{check.error:.4f}",
                "ok" if check.passed else f"FAILED {check.failure or ''}",
                *(f"{time:.0f}" if time else "" for time in (check.fused_microseconds, check.unfused_microseconds)),
            ]
            for check in diagnosis.checks
        ),
    )
    if diagnosis.timings:
        print_table(
            ["add, norm and linear", "mode", *(f"{tokens} tokens, us" for tokens in diagnosis.timings[0].microseconds)],
            (
                [row.kernel, row.mode, *(f"{time:.0f}" for time in row.microseconds.values())]
                for row in diagnosis.timings
            ),
        )
    if diagnosis.model_timings:
        print_model_timings(diagnosis.model_timings)
    print(f"{sum(check.passed for check in diagnosis.checks)} of {len(diagnosis.checks)} checks passed.")
