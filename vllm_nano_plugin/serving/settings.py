from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..kernels.base import Activations
from ..numerics.activations import StaticScale

if TYPE_CHECKING:
    from .backends import Backend


@dataclass(frozen=True)
class MethodSettings:
    """What was decided for one int8 layer before it is built."""

    backend: "Backend"
    kernel: str
    activations: Activations
    static: StaticScale | None = None
    may_narrow: bool = False
    has_random_weights: bool = False  # so nothing arrives at first
