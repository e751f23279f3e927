"""Which modules of a float model are quantized."""

from .architecture import HEAD
from .manifest import Manifest
from .schema import int8_spec


def plan(source: Manifest) -> Manifest:
    """`source` with every remaining float linear, the embedding and the head as int8."""
    matrices = source.architecture.matrices
    chosen = {name: int8_spec(matrices[name]) for name in matrices if not (name == HEAD and source.tied)}
    return Manifest(source.architecture, chosen | source.modules)
