"""Which modules are quantized, and how. The command, the server and `policies` all decide here, from names alone."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, get_args

from ..errors import OptionError
from .architecture import HEAD
from .manifest import Manifest
from .schema import int8_spec

Policy = Literal["all", "full", "state_safe"]
Mode = Literal["exact", "int8", "fp8"]
POLICIES, MODES = get_args(Policy), get_args(Mode)
FP8_CAPABILITY = (8, 9)

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)(?:\.|$)")
_DENSE_MLP = re.compile(r"(?:^|\.)layers\.\d+\.mlp\.(shared_expert\.)?(gate|up|gate_up|down)_proj$")
_OUTSIDE_DECODER = re.compile(r"(?:^|\.)(visual|vision\w*|audio\w*|mtp\w*)\.")


def normalize_mode(mode: str) -> str:
    name = "".join(mode.split()).lower()
    return "exact" if name in ("", "none", "bf16") else name


def layer_of(name: str) -> int | None:
    """The number of the decoder layer that holds this module, if one does."""
    found = None if _OUTSIDE_DECODER.search(name) else _LAYER.search(name)
    return int(found[1]) if found else None


def is_target(policy: str, name: str, last_layer: int | None) -> bool:
    if policy == "all" or (name.rpartition(".")[2] == HEAD and not _OUTSIDE_DECODER.search(name)):
        return True
    layer = layer_of(name)
    return layer is not None and bool(_DENSE_MLP.search(name)) and (policy == "full" or layer == last_layer)


@dataclass(frozen=True)
class Selection:
    policy: str = "all"
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()  # wins over `include`

    def choose(self, names: Iterable[str], layers: int) -> set[str]:
        if self.policy not in POLICIES:
            raise OptionError(f"policy: {self.policy!r} is unknown. Use one of: {', '.join(POLICIES)}.")
        names = list(names)
        chosen = {name for name in names if is_target(self.policy, name, layers - 1)}
        chosen = (chosen | _matching("include", self.include, names)) - _matching("exclude", self.exclude, names)
        if not chosen:
            raise OptionError("exclude: the patterns leave nothing to quantize. Remove one.")
        return chosen


def _matching(option: str, patterns: Sequence[str], names: list[str]) -> set[str]:
    """A pattern is a glob for any run of whole parts of a name, such as `down_proj` or `layers.[01].mlp`."""
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip()}.*")}
        if not found:
            raise OptionError(
                f"{option}: {pattern!r} matches no module that can be quantized. Names look like {names[1]}."
            )
        matched |= found
    return matched


def plan(source: Manifest, selection: Selection | None = None) -> Manifest:
    """`source` with the selected modules as int8."""
    architecture = source.architecture
    return with_int8(source, (selection or Selection()).choose(architecture.matrices, architecture.layers))


def with_int8(source: Manifest, names: set[str]) -> Manifest:
    """A tied head stays tied only if it and the embedding fare alike."""
    architecture = source.architecture
    has_table, has_head = architecture.embedding in names, HEAD in names
    if source.tied and has_table and has_head:
        names = names - {HEAD}
    modules = {name: int8_spec(architecture.matrices[name]) for name in sorted(names)} | source.modules
    return replace(source, modules=modules, info=source.info.model_copy(update={"float_head": has_table > has_head}))
