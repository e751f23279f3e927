"""The files, beside its config and its weights, without which a model cannot be loaded or shared."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..io import files

_OTHER_SETTINGS = (
    "tokenizer.model.v[0-9]*", "tekken.json", "*.tiktoken", "tiktoken.model", "spiece.model", "sentencepiece*.model",
    "*.spm", "bpe.codes", "emoji.json", "normalizer.json", "sentence_*_config.json",
    "config_sentence_transformers.json", "sparse_linear.pt", "colbert_linear.pt",
)  # fmt: skip
_LICENCE = re.compile(r"([a-z]+[-_])?(licen[cs]e|copying|notice|use_policy)([-_.][\w.-]*)?", re.IGNORECASE)
_LICENCE_ENDINGS = ("", ".md", ".txt", ".pdf", ".rst")
# sentence-transformers keeps each further module in a numbered folder, such as 1_Pooling.
_MODULE_FILES = ("[0-9]*_*/config.json", "[0-9]*_*/model.safetensors", "[0-9]*_*/pytorch_model.bin")
_SETTINGS_THAT_NAME_CODE = ("tokenizer_config.json", "*processor_config.json")
_NAMED_MODULE, _IMPORTED_MODULE = r'"(\w+)\.\w+"', r"(?m)^\s*from \.(\w+) import"


def is_needed(name: str) -> bool:
    path = PurePosixPath(name)
    if len(path.parts) > 1:
        return files.matches(name, (*_MODULE_FILES, "additional_chat_templates/*.jinja"))
    is_licence = _LICENCE.fullmatch(name) and (path.suffix.lower() in _LICENCE_ENDINGS or path.suffix[1:].isdecimal())
    return bool(is_licence) or files.matches(name, (*files.SETTINGS_FILES, *_OTHER_SETTINGS))


def is_what_it_seems(path: Path) -> bool:
    """A link is, if it leads to a file of the same name, to another that a model needs, or into the hub's cache."""
    real = Path(os.path.realpath(path))
    return real.name == path.name or real.parent.name == "blobs" or is_needed(real.name)


def named_code(folder: Path, names: set[str]) -> set[str]:
    """Of `names`, the Python files that a tokenizer or a processor asks for, and those that they import."""
    settings = [name for name in names if files.matches(name, _SETTINGS_THAT_NAME_CODE) and "/" not in name]
    unread = [code for name in settings for code in _modules(folder / name, _NAMED_MODULE)]
    found: set[str] = set()
    while unread:
        if (name := unread.pop()) in names - found:
            found.add(name)
            unread += _modules(folder / name, _IMPORTED_MODULE)
    return found


def _modules(path: Path, pattern: str) -> Iterator[str]:
    if path.is_file() and path.stat().st_size <= files.MAX_JSON_BYTES:
        yield from (f"{module}.py" for module in re.findall(pattern, path.read_text(errors="replace")))
