"""A model folder that is ready to share: the files that it needs, a model card and a record of its origin."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from ..errors import CheckpointError
from . import files, hub
from .card import Card, read_card, write_card
from .companions import Companions, find_companions
from .manifest import Manifest
from .modes import narrow_mode
from .origin import HeldOutScore, Origin, Record, Step, digest, read_record
from .overwrite import files_to_keep, output_path
from .schema import QUANT_METHOD
from .snapshot import Snapshot
from .spelling import Spelling
from .staging import staged_folder
from .tensor_files import TensorFiles
from .weight_files import tensor_names
from .writer import write_index, write_json

_NANO_USAGE = """## Serving

Install vllm-nano-plugin beside vLLM. Then, with this model's name or folder as `MODEL`:

    vllm serve MODEL --quantization nano_int8{runner}

In transformers, **`import vllm_nano_plugin` before `from_pretrained`**, which otherwise raises.
"""


class Source(Protocol):
    """The model that an output is made from."""

    folder: Path
    config: dict[str, Any]
    tensors: TensorFiles
    spelling: Spelling


@dataclass(frozen=True)
class Publication:
    folder: Path  # where the config and the weights go
    source: Source
    companions: Companions
    card: Card  # the source's

    def describe(self, step: Step, held_out: HeldOutScore | None, usage: str) -> Origin:
        """Write the card and the record, once the weights are written."""
        origin = _origin_of(self.source)
        origin = replace(origin, steps=[*origin.steps, step], held_out=held_out)
        weights = [path for path in self.folder.glob("*.safetensors") if path.name not in self.companions.names]
        weight_bytes = sum(path.stat().st_size for path in weights)
        write_card(self.folder, self.card, origin, weight_bytes, usage, is_nano=QUANT_METHOD in usage)
        self._hide_other_tensors(weights)
        digests = {name: digest(self.folder / name) for name in [files.CARD, *self.companions.names]}
        write_json(self.folder / files.ORIGIN, asdict(Record(origin, digests)))
        return origin

    def _hide_other_tensors(self, weights: list[Path]) -> None:
        """Without an index, vLLM would load a companion such as a value head as part of the model."""
        if len(weights) == 1 and len(list(self.folder.glob("*.safetensors"))) > 1:
            (path,) = weights
            weight_map = dict.fromkeys(sorted(tensor_names(path)), path.name)
            write_index(self.folder, path.stem, weight_map, path.stat().st_size)


@contextmanager
def publishing(
    out: files.PathLike, overwrite: bool, source: Source, copy: Sequence[str], other_inputs: Iterable[Path] = ()
) -> Iterator[Publication]:
    """Stage `out` with the companions of `source` in it. It appears only if no input changed meanwhile."""
    companions, snapshot = find_companions(source.folder, source.tensors.paths, copy), source.tensors.snapshot
    snapshot.add(source.folder / name for name in [files.CARD, files.ORIGIN, *companions.names])
    snapshot.add(other_inputs)
    _origin_of(source)  # whatever can be refused is refused before the long work
    card = read_card(source.folder / files.CARD)
    with staged_folder(out, overwrite, [source.folder, *snapshot.paths]) as folder:
        _copy(companions.names, source.folder, folder, snapshot)
        (folder / files.CARD).touch()
        files_to_keep(output_path(out), folder)
        yield Publication(folder, source, companions, card)
        _narrow_modes(folder, source)
        snapshot.require_unchanged()


def nano_usage(manifest: Manifest) -> str:
    return _NANO_USAGE.format(runner="" if manifest.architecture.head else " --runner pooling")


def describe_left_out(left_out: dict[str, list[str]]) -> Iterator[str]:
    for reason, names in left_out.items():
        yield f"Not copied ({reason}): {', '.join(names)}"


def _copy(names: Sequence[str], source: Path, folder: Path, snapshot: Snapshot) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with snapshot.reading(source / name):
            try:
                original = (source / name).open("rb")
            except OSError as error:
                raise CheckpointError(f"{source / name}: {error.strerror}. Make it readable or move it out.") from error
            with original, (folder / name).open("wb") as copy:
                shutil.copyfileobj(original, copy)


def _narrow_modes(folder: Path, source: Source) -> None:
    for path in [folder, *folder.rglob("*")]:
        is_weights = path.parent == folder and path.suffix == ".safetensors"
        narrow_mode(path, [source.folder / path.relative_to(folder), *(source.tensors.paths if is_weights else ())])


def _origin_of(source: Source) -> Origin:
    if record := read_record(source.folder):
        return record.origin
    name, commit = hub.model_in(source.folder) or (None, None)
    return Origin([], source.tensors.nbytes, name, commit)
