"""What a config.json says about a checkpoint, float or Nano, checked against the architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..errors import CheckpointError
from .architecture import Architecture
from .foreign import already_quantized, check_compressed_tensors
from .inventory import read_architecture
from .schema import (
    FORMAT_VERSION,
    LEGACY_ALIAS,
    LEGACY_ARCHITECTURE,
    QUANT_METHOD,
    EmbeddingSpec,
    FormatInfo,
    Int8LinearSpec,
    ModuleSpec,
    ModuleSpecs,
    TrueQuantSpec,
)
from .validation import parse

SMOOTHED_KEY = "nano_smoothed"  # lets an exported checkpoint remember
REMAKE = (
    "If a newer release wrote it, upgrade vllm-nano-plugin. "
    "Otherwise make it again from the float model with `vllm-nano quantize`."
)
DAMAGED = "The checkpoint is damaged: download it again, or make it again with `vllm-nano quantize`."
NOT_UNDERSTOOD = (
    "The files may be whole, but they are not the model that config.json describes. If transformers opens the "
    "folder, save it again with `save_pretrained`. Otherwise check that config.json belongs to these weights."
)


@dataclass(frozen=True)
class Manifest:
    architecture: Architecture
    modules: dict[str, ModuleSpec] = field(default_factory=dict)  # empty for a float model
    info: FormatInfo = field(default_factory=FormatInfo)

    @property
    def tied(self) -> bool:
        """Whether the head is the embedding, unless the files turn out to hold a different one."""
        head = self.architecture.head
        if head is None or head in self.modules or self.info.float_head:
            return False
        return self.architecture.embedding in self.modules or self.architecture.ties_head

    @property
    def head_table(self) -> str | None:
        """The module whose rows the head multiplies by."""
        return self.architecture.embedding if self.tied else self.architecture.head

    @cached_property
    def has_static_scales(self) -> bool:
        return any(spec.static for spec in self.modules.values())

    @property
    def least_version(self) -> int:
        """The oldest format that can hold this, which is the one written, so that older releases read it."""
        specs = [spec.model_dump(exclude_none=True) for spec in self.modules.values()]
        if self.info.headless or any(
            "bias_dtype" in spec or {"scale_dtype", "deg_rows"} <= spec.keys() for spec in specs
        ):
            return 3
        has_new_specs = any(spec.get("bits") == 6 or {"input_scale", "scale_dtype"} & spec.keys() for spec in specs)
        has_new_fields = self.info.model_dump(exclude_defaults=True, exclude={"format_version"})
        return 2 if has_new_specs or has_new_fields else 1

    def untied(self) -> "Manifest":
        """The same model with a head of its own, stored as the embedding is."""
        modules, head = dict(self.modules), self.architecture.head
        if head and self.tied and (table := modules.get(self.architecture.embedding)):
            rows, columns = table.shape
            modules[head] = Int8LinearSpec(out_features=rows, in_features=columns, scale_dtype=table.scale_dtype)
        return replace(self, architecture=replace(self.architecture, ties_head=False), modules=modules)

    def headless(self) -> "Manifest":
        if self.architecture.head is None:
            return self
        info = self.info.model_copy(update={"headless": True})
        return replace(self, architecture=self.architecture.without_head(), info=info)

    def to_config(self, source_config: Mapping[str, Any], spell: Callable[[str], str] = str) -> dict[str, Any]:
        """`source_config` as the config.json of this checkpoint. `spell` gives a module's name in its files."""
        config = float_config(source_config, self.tied)
        config["quantization_config"] = {
            "quant_method": QUANT_METHOD,
            **self.info.model_dump(exclude_defaults=True),
            "format_version": self.least_version,
        }
        config["nanollm_modules"] = {
            spell(name): self.modules[name].model_dump(exclude_none=True)
            for name in self.architecture.matrices
            if name in self.modules
        }
        return config


def float_config(config: Mapping[str, Any], tied: bool | None = None) -> dict[str, Any]:
    """The config.json of the float model that has this checkpoint's geometry."""
    ours = ("nanollm_modules", "quantization_config", SMOOTHED_KEY)
    about_source_files = ("auto_map", "_name_or_path", "transformers_weights")
    plain = {key: value for key, value in config.items() if key not in ours + about_source_files}
    if plain.get("architectures") == [LEGACY_ARCHITECTURE]:
        plain["architectures"] = [LEGACY_ALIAS]
    if tied is None:
        return plain
    if isinstance(plain.get("text_config"), dict):
        plain["text_config"] = plain["text_config"] | {"tie_word_embeddings": tied}
    return plain | {"tie_word_embeddings": tied}


def read_manifest(config: Mapping[str, Any], where: str) -> Manifest:
    info = _read_format_info(config.get("quantization_config"), where)
    architecture = read_architecture(float_config(config), where)
    entries = config.get("nanollm_modules")
    if not entries:
        if info is not None or config.get("architectures") == [LEGACY_ARCHITECTURE]:
            raise CheckpointError(f"{where}: a Nano checkpoint needs nanollm_modules, which is missing. {REMAKE}")
        return Manifest(architecture, info=FormatInfo(smoothed=config.get(SMOOTHED_KEY) is True))
    if info and info.headless:
        architecture = architecture.without_head()
    modules: dict[str, ModuleSpec] = {}
    for stored, spec in parse(ModuleSpecs, entries, f"{where}: nanollm_modules", REMAKE).items():
        name = architecture.canonical(f"{stored}.weight").removesuffix(".weight")
        if fault := find_misfit(architecture, name, spec):
            raise CheckpointError(f"{where}: nanollm_modules: {stored}: {fault}. {REMAKE}")
        modules[name] = spec
    manifest = Manifest(architecture, modules, info or FormatInfo())
    check_static_scales(manifest, where)
    return manifest


def check_static_scales(manifest: Manifest, where: str) -> None:
    """Linears that read one input are multiplied together, so they must round it alike."""
    for group in manifest.architecture.fused_groups():
        if len({manifest.modules[name].static for name in group if name in manifest.modules}) > 1:
            raise CheckpointError(
                f"{where}: {', '.join(group)} read one input but differ in input_scale or input_offset. {REMAKE}"
            )


def _read_format_info(entry: Any, where: str) -> FormatInfo | None:
    if entry is None:
        return None
    method = entry.get("quant_method") if isinstance(entry, dict) else None
    if method != QUANT_METHOD:
        raise already_quantized(f"{where}: quantization_config", method, lambda: check_compressed_tensors(entry, where))
    version = entry.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{where}: quantization_config: format_version {version} is newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade vllm-nano-plugin."
        )
    return parse(FormatInfo, entry, f"{where}: quantization_config", REMAKE)


def find_misfit(architecture: Architecture, name: str, spec: ModuleSpec) -> str | None:
    """Why `spec` cannot describe the module `name`, if it cannot."""
    matrix = architecture.matrices.get(name)
    if matrix is None:
        return "the model has no linear or embedding module of this name"
    if isinstance(spec, EmbeddingSpec) != (matrix.role == "embedding"):
        return f"kind {spec.kind!r} does not suit this module"
    if spec.shape != (matrix.rows, matrix.columns):
        return f"its size is given as {list(spec.shape)}, but the model's is {[matrix.rows, matrix.columns]}"
    if spec.has_bias != matrix.has_bias:
        return f"has_bias is {spec.has_bias}, but the model's module has {'a' if matrix.has_bias else 'no'} bias"
    if isinstance(spec, TrueQuantSpec):
        if spec.prot_rows + spec.deg_rows > matrix.rows:
            return f"prot_rows and deg_rows add up to more than its {matrix.rows} rows"
        if spec.pad is not None and spec.deg_rows and spec.bits in (2, 4):
            filler = -matrix.columns % (8 // spec.bits)
            if spec.pad != filler:
                return f"pad is {spec.pad}, but {matrix.columns} columns of {spec.bits} bits need {filler}"
    return None
