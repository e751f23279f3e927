"""`vllm-nano convert` as a function."""

from itertools import chain

from ..checkpoint import files
from ..checkpoint.manifest import Manifest
from ..checkpoint.overlay import open_overlay
from ..checkpoint.policy import plan
from ..checkpoint.staging import check_target, staged_folder
from ..checkpoint.stream import assemble, quantize_entries
from ..checkpoint.summary import CheckpointSummary, inspect_checkpoint
from ..checkpoint.writer import write_metadata, write_weights
from ..errors import CheckpointError
from ..progress import Progress
from .job import open_float_model


def convert_checkpoint(
    source: files.PathLike,
    out: files.PathLike,
    *,
    base: files.PathLike | None = None,
    quantize_rest: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> CheckpointSummary:
    """Join an overlay, a folder or its zip, with its base model into an ordinary Nano checkpoint.

    Nothing is rounded unless `quantize_rest` asks for the base's remaining modules as int8.
    """
    check_target(out, overwrite)
    path = files.locate(source)
    if not (path.is_file() or (path / files.OVERLAY_WEIGHTS).is_file()):
        raise CheckpointError(
            f"{source} is not an overlay: it has no {files.OVERLAY_WEIGHTS}. "
            "For a float model, use `vllm-nano quantize`."
        )
    with open_overlay(path) as overlay:
        base = base or overlay.base
        if base is None:
            raise CheckpointError(f"{source}: {files.OVERLAY_SPEC} has no base_model_id. Name the model with --base.")
        try:
            model = open_float_model(base)
        except CheckpointError as error:
            raise CheckpointError(f"The base model cannot be used; --base names another. {error}") from error
        architecture = model.manifest.architecture
        architecture.require_dense(base, "an overlay")
        joined = Manifest(architecture, dict(overlay.specs(architecture)))
        target = plan(joined) if quantize_rest else joined
        kept = [name for name in model.names if name.rpartition(".")[0] not in joined.modules]
        tracked = Progress(progress).track(kept, "Converting", len(kept))
        tensors = chain(overlay.tensors(), ((name, model.tensors.read(name)) for name in tracked))
        with staged_folder(out, overwrite, [path, model.folder]) as folder:
            write_weights(folder, quantize_entries(target, assemble(joined, tensors, overlay.where)))
            write_metadata(folder, target.to_config(model.config), model.folder)
    return inspect_checkpoint(out)
