"""What a config.json says about a checkpoint, float or Nano, checked against the architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..errors import CheckpointError
from ..numerics.rotation import can_rotate
from .architecture import Architecture
from .expert_entries import entry_of, find_experts_misfit, specs_of
from .experts import DOWN, split_module
from .foreign import already_quantized, check_compressed_tensors
from .fp8 import Fp8Format, is_fp8, read_fp8_format
from .inventory import read_architecture
from .native_head import with_native_head
from .schema import (
    FORMAT_VERSION,
    LEGACY_ALIAS,
    LEGACY_ARCHITECTURE,
    QUANT_METHOD,
    ExpertsLayout,
    ExpertsSpec,
    FormatInfo,
    Int8LinearSpec,
    ManifestEntries,
    ModuleSpec,
    TrueQuantSpec,
    int8_spec,
    is_embedding,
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
    expert_layouts: dict[str, ExpertsLayout] = field(default_factory=dict)  # how quantized experts were stored before
    fp8: Fp8Format | None = None  # for a float model whose weights are stored as FP8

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

    @cached_property
    def has_rotated_rows(self) -> bool:
        return any(spec.rotation for spec in self.modules.values())

    @cached_property
    def has_row_groups(self) -> bool:
        return any(isinstance(spec, TrueQuantSpec) for spec in self.modules.values())

    @cached_property
    def int8_experts(self) -> list[str]:
        """The layers' experts that are quantized."""
        found = {split_module(name)[0] for name in self.modules if self.architecture.is_expert(name)}
        return [name for name in self.architecture.experts if name in found]

    def untied(self) -> "Manifest":
        """The same model with a head of its own, stored as the embedding is."""
        modules, head = dict(self.modules), self.architecture.head
        if head and self.tied and (table := modules.get(self.architecture.embedding)):
            rows, columns = table.shape
            modules[head] = Int8LinearSpec(out_features=rows, in_features=columns, scale_dtype=table.scale_dtype)
        return replace(self, architecture=replace(self.architecture, ties_head=False), modules=modules)

    def rotated(self, with_head: bool = False) -> "Manifest":
        """This plan of int8 modules with each linear rotated whose width allows it, and a layer's experts together."""
        modules = dict(self.modules)
        for name in modules:
            matrix = self.architecture.matrices[name]
            widths = (matrix.columns, matrix.rows) if matrix.role == "expert" else (matrix.columns,)
            is_wanted = matrix.role in ("linear", "expert") or (with_head and name == self.head_table)
            if is_wanted and can_rotate(*widths):
                modules[name] = int8_spec(matrix, rotated=True)
        return replace(self, modules=modules)

    def headless(self) -> "Manifest":
        if self.architecture.head is None:
            return self
        info = self.info.model_copy(update={"headless": True})
        return replace(self, architecture=self.architecture.without_head(), info=info)

    def without_draft_head(self) -> "Manifest":
        architecture = self.architecture.without_draft_head()
        modules = {name: spec for name, spec in self.modules.items() if name in architecture.matrices}
        return replace(self, architecture=architecture, modules=modules)

    def to_config(self, source_config: Mapping[str, Any], spell: Callable[[str], str] = str) -> dict[str, Any]:
        """`source_config` as the config.json of this checkpoint. `spell` gives a module's name in its files."""
        config = float_config(source_config, self.tied)
        config["quantization_config"] = {
            "quant_method": QUANT_METHOD,
            **self.info.model_dump(exclude_defaults=True),
            "format_version": FORMAT_VERSION,
        }
        entries: dict[str, ModuleSpec | ExpertsSpec] = {}
        for name in self.architecture.matrices:
            if name in self.modules and not self.architecture.is_expert(name):
                entries[spell(name)] = self.modules[name]
        for name in self.int8_experts:
            layout = self.expert_layouts[name]
            entries[layout.stem] = entry_of(self.architecture.experts[name], self.modules, layout)
        config["nanollm_modules"] = {name: entry.model_dump(exclude_none=True) for name, entry in entries.items()}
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
    quantization = config.get("quantization_config")
    fp8 = read_fp8_format(config["quantization_config"], where) if is_fp8(quantization) else None
    info = None if fp8 else _read_format_info(quantization, where)
    architecture = read_architecture(float_config(config), where)
    entries = config.get("nanollm_modules")
    if not entries:
        if info is not None or config.get("architectures") == [LEGACY_ARCHITECTURE]:
            raise CheckpointError(f"{where}: a Nano checkpoint needs nanollm_modules, which is missing. {REMAKE}")
        return Manifest(architecture, info=FormatInfo(smoothed=config.get(SMOOTHED_KEY) is True), fp8=fp8)
    if info and info.headless:
        architecture = architecture.without_head()
    manifest = replace(_read_modules(architecture, entries, f"{where}: nanollm_modules"), info=info or FormatInfo())
    check_static_scales(manifest, where)
    return manifest


def _read_modules(architecture: Architecture, fields: Any, where: str) -> Manifest:
    def fault(stored: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{where}: {stored}: {cause}. {REMAKE}")

    entries = parse(ManifestEntries, fields, where, REMAKE)
    weights = [f"{name}.0.{DOWN}" if isinstance(entry, ExpertsSpec) else name for name, entry in entries.items()]
    architecture = with_native_head(architecture, {f"{name}.weight": None for name in weights})
    modules: dict[str, ModuleSpec] = {}
    layouts = {}
    for stored, entry in entries.items():
        if not isinstance(entry, ExpertsSpec):
            name = architecture.canonical(f"{stored}.weight").removesuffix(".weight")
            if architecture.is_expert(name):
                raise fault(stored, "an expert belongs in the entry of its layer's experts")
            specs = {name: entry}
        elif experts := architecture.experts_beside(stored):
            if cause := find_experts_misfit(architecture, experts, entry):
                raise fault(stored, cause)
            specs, layouts[experts.name] = specs_of(experts, entry), entry.source
        else:
            raise fault(stored, "the model has no experts there")
        for name, spec in specs.items():
            if cause := find_misfit(architecture, name, spec):
                raise fault(name if isinstance(entry, ExpertsSpec) else stored, cause)
        modules |= specs
    return Manifest(architecture, modules, expert_layouts=layouts)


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
    if is_embedding(spec) != (matrix.role == "embedding"):
        return f"kind {spec.kind!r} does not suit this module"
    if spec.shape != (matrix.rows, matrix.columns):
        return f"its size is given as {list(spec.shape)}, but the model's is {[matrix.rows, matrix.columns]}"
    if spec.has_bias != matrix.has_bias:
        return f"has_bias is {spec.has_bias}, but the model's module has {'a' if matrix.has_bias else 'no'} bias"
    if matrix.role == "expert" and spec.static:
        return "an expert's input is rounded for each token, so it cannot have an input_scale"
    if spec.rotation and not can_rotate(matrix.columns):
        return f"rotation is {spec.rotation}, which does not divide its {matrix.columns} columns"
    if spec.rotation and spec.static:
        return "a rotated input is rounded for each token, so it cannot have an input_scale"
    if isinstance(spec, TrueQuantSpec):
        if spec.prot_rows + spec.deg_rows > matrix.rows:
            return f"prot_rows and deg_rows add up to more than its {matrix.rows} rows"
        if spec.deg_is_rest and spec.prot_rows + spec.deg_rows < matrix.rows:
            return f"deg_is_rest is set, but prot_rows and deg_rows add up to less than its {matrix.rows} rows"
        if spec.pad is not None and spec.deg_rows and spec.bits in (2, 4):
            filler = -matrix.columns % (8 // spec.bits)
            if spec.pad != filler:
                return f"pad is {spec.pad}, but {matrix.columns} columns of {spec.bits} bits need {filler}"
    return None
