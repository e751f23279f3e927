"""Whether a model's head is its embedding. The config makes a claim, which the files and the policy can overrule."""

from dataclasses import replace

from ..errors import OptionError
from .manifest import Manifest
from .schema import int8_spec
from .tensor_files import TensorFiles


def settled_by_files(manifest: Manifest, tensors: TensorFiles) -> Manifest:
    """A stored head that differs from the embedding is used. A float model with neither a head nor a tie has none."""
    head, embedding = manifest.architecture.head, manifest.architecture.embedding
    parts = [part for part in ("weight", "q", "scale") if f"{head}.{part}" in tensors.headers]
    if manifest.tied:
        pairs = [(f"{head}.{part}", f"{embedding}.{part}") for part in parts]
        is_copy = all(original in tensors.headers and tensors.equal(copy, original) for copy, original in pairs)
        return manifest if is_copy else manifest.untied()
    return manifest if parts or manifest.modules else manifest.headless()


def with_int8(source: Manifest, names: set[str]) -> Manifest:
    """`source` with these modules as int8. A tied head stays tied only if it and the embedding fare alike."""
    architecture = source.architecture
    embedding_is_int8, head_is_int8 = architecture.embedding in names, architecture.head in names
    if source.tied and embedding_is_int8 and head_is_int8:
        names = names - {architecture.head}
    elif source.tied and not architecture.can_untie:
        names = names - {architecture.embedding, architecture.head}
        embedding_is_int8 = False
    if not names and not source.modules:
        raise OptionError("The policy leaves nothing to quantize, as this family's head must stay tied. Use `all`.")
    head_stays_float = embedding_is_int8 and not head_is_int8 and architecture.head is not None
    modules = {name: int8_spec(architecture.matrices[name]) for name in sorted(names)} | source.modules
    return replace(source, modules=modules, info=source.info.model_copy(update={"float_head": head_stays_float}))
