import os
from typing import TYPE_CHECKING

import typer

from .common import AsJson, print_json, print_table

if TYPE_CHECKING:
    from ..bench.doctor import Diagnosis


def doctor(as_json: AsJson = False) -> None:
    """Report versions, device and kernels, and check each kernel on the real device."""
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    import torch

    from ..bench.doctor import diagnose
    from ..serving.backends import current_backend

    backend = current_backend()
    diagnosis = diagnose(backend, torch.device(backend.device_type))
    (print_json if as_json else _print)(diagnosis)
    if not all(check.passed for check in diagnosis.checks):
        raise typer.Exit(1)


def _print(diagnosis: "Diagnosis") -> None:
    print(", ".join(f"{name} {version}" for name, version in diagnosis.versions.items()))
    print(f"Device: {diagnosis.device}")
    print("Default kernels: " + ", ".join(f"{layers}: {kernel}" for layers, kernel in diagnosis.chosen.items()))
    for reason in diagnosis.declined:
        print(f"Not checked: {reason}")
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
    print(f"{sum(check.passed for check in diagnosis.checks)} of {len(diagnosis.checks)} checks passed.")
