"""Where offline work runs."""

import torch

from ..errors import OptionError


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def check_device(name: str | None) -> None:
    try:
        torch.zeros(1, device=name).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the device and the build
        raise OptionError(f"--device: {name!r} cannot be used here. Try {best_device()}.") from error
