"""What two folders must share besides their weights, if they are to answer alike."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from ..checkpoint.io import files
from ..corpus.tokens import load_tokenizer
from ..errors import CheckpointError

PROBE_TEXT = "Hello,  Wörld! It's 2024:\n\tdef f(x): return 你好 🙂"
_QUESTION = "When is high tide"
_ABOUT_THE_FILE = ("transformers_version", "_from_model_config")
# By what a difference is called. transformers reads the first two kinds for us, from whichever files hold them.
_JSON_SETTINGS = {
    "generation config": ("generation_config.json",),
    "chat template": ("chat_template.json",),
    "processor's settings": ("preprocessor_config.json", "processor_config.json"),
    "pooling": ("modules.json", "1_Pooling/config.json", "sentence_bert_config.json"),
}
_TOKENIZER_FACTS: dict[str, Callable[[Any], Any]] = {
    "the tokenizer differs in its vocabulary": lambda tokenizer: tokenizer.get_vocab(),
    "the tokenizer differs in its special tokens": lambda tokenizer: tokenizer.special_tokens_map,
    "the tokenizer differs in how it splits text": lambda tokenizer: tokenizer(PROBE_TEXT).input_ids,
    "the chat template differs": lambda tokenizer: tokenizer.chat_template,
}


def find_differences(reference: Path, candidate: Path) -> Iterator[str]:
    exact = load_tokenizer(reference)
    try:
        judged = load_tokenizer(candidate)
        yield from (difference for difference, fact in _TOKENIZER_FACTS.items() if fact(exact) != fact(judged))
        if judged.chat_template and not _renders_a_question(judged):
            yield "the chat template is broken: it fails on a plain question, or leaves it out"
    except CheckpointError as error:
        yield f"the tokenizer is missing or broken: {error}"
    for kind, names in _JSON_SETTINGS.items():
        for name in names:
            if cause := _json_difference(reference / name, candidate / name):
                yield f"the {kind} differs: {name} {cause}"


def _renders_a_question(tokenizer: Any) -> bool:
    """A multimodal model's template may take only a list of parts."""
    for content in (_QUESTION, [{"type": "text", "text": _QUESTION}]):
        with suppress(TemplateError, TypeError, ValueError):
            if _QUESTION in tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False):
                return True
    return False


def _json_difference(reference: Path, candidate: Path) -> str | None:
    if reference.exists() != candidate.exists():
        return "is missing" if reference.exists() else "is only in the candidate"
    if not reference.exists() or reference.read_bytes() == candidate.read_bytes():
        return None
    try:
        exact, judged = files.read_json(reference), files.read_json(candidate)
    except CheckpointError:
        return "has other content"
    keys = sorted(key for key in exact | judged if exact.get(key) != judged.get(key) and key not in _ABOUT_THE_FILE)
    return f"has another {', '.join(keys):.200}" if keys else None
