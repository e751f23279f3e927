"""Turns the specs of a layer's many expert matrices into one entry of `nanollm_modules`, and back."""

from collections.abc import Mapping

from ..errors import CheckpointError
from .architecture import Architecture, expert_matrices
from .experts import Experts
from .schema import ExpertsLayout, ExpertsSpec, ModuleSpec, int8_spec


def entry_of(experts: Experts, modules: Mapping[str, ModuleSpec], layout: ExpertsLayout) -> ExpertsSpec:
    exceptions = {}
    rotation = next((modules[module].rotation for module in experts.modules() if module in modules), None)
    for module, matrix in expert_matrices(experts).items():
        if module not in modules:
            raise CheckpointError(
                f"{module} is float beside int8 experts, and no runtime mixes the two in a layer. "
                "Start from the float model."
            )
        if modules[module] != int8_spec(matrix, bool(rotation)):
            exceptions[module.removeprefix(f"{experts.name}.")] = modules[module]
    return ExpertsSpec(
        num_experts=experts.count,
        hidden_size=experts.hidden_size,
        intermediate_size=experts.intermediate_size,
        source=layout,
        rotation=rotation,
        exceptions=exceptions,
    )


def specs_of(experts: Experts, entry: ExpertsSpec) -> dict[str, ModuleSpec]:
    defaults = {module: int8_spec(matrix, bool(entry.rotation)) for module, matrix in expert_matrices(experts).items()}
    return defaults | {f"{experts.name}.{name}": spec for name, spec in entry.exceptions.items()}


def find_experts_misfit(architecture: Architecture, experts: Experts, entry: ExpertsSpec) -> str | None:
    """Why `entry` cannot describe these experts, if it cannot."""
    given = [entry.num_experts, entry.hidden_size, entry.intermediate_size]
    actual = [experts.count, experts.hidden_size, experts.intermediate_size]
    if given != actual:
        return f"its count and sizes are given as {given}, but the model's are {actual}"
    if entry.source.names.keys() != set(experts.projections):
        return f"source must name {', '.join(experts.projections)}"
    for stack, projections in experts.stacked_projections.items():
        for projection in projections:
            name = entry.source.names[projection]
            is_stack = "*" not in name and stack in (name, architecture.rename(name))
            is_single = architecture.canonical(name.replace("*", "0")) == f"{experts.name}.0.{projection}.weight"
            if not (is_stack or (is_single and "*" in name)):
                return f"source: {name!r:.200} is not a name of their {projection}"
    return None
