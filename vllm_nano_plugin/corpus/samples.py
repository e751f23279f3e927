"""Reads plain text, JSON Lines or a JSON list, a sample at a time."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from ..checkpoint.files import PathLike
from ..errors import TextError

Chat = list[dict[str, str]]
Sample = str | Chat

MAX_LINE_CHARACTERS = 1 << 24
MAX_JSON_CHARACTERS = 1 << 28

# The usual field names, in order of preference and in any letter case.
_CHAT_FIELDS = ("messages", "conversations", "conversation", "chat")
_TEXT_FIELDS = ("text", "content", "body", "sentence")
_PROMPT_FIELDS = ("prompt", "question", "instruction", "query", "problem", "input")
_ANSWER_FIELDS = ("answer", "response", "completion", "output", "solution")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_FORMS = "Use UTF-8 text, or JSON Lines whose records have a text, prompt or messages field."


def read_samples(file: PathLike) -> Iterator[Sample]:
    """Each line of plain text, or each record. Blank ones are skipped, and a file with none is an error."""
    path = Path(file).expanduser()
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".arrow"):
        raise TextError(f"{path}: tables are not read. {_FORMS}")
    if path.exists() and not path.is_file():  # the text is read more than once
        raise TextError(f"{path} is a folder or a pipe. Give the path of a file.")
    found = False
    try:
        with path.open(encoding="utf-8-sig") as stream:
            for sample in _read(path, stream):
                if sample:
                    found = True
                    yield sample
    except UnicodeDecodeError as error:
        raise TextError(f"{path}: not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except OSError as error:
        raise TextError(f"{path}: {error.strerror}. Give the path of a local file.") from error
    if not found:
        raise TextError(f"{path}: the file holds no text. {_FORMS}")


def _lines(path: Path, stream: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE_CHARACTERS), ""), start=1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise TextError(f"{path}: line {number} is longer than {MAX_LINE_CHARACTERS:,} characters. Split it.")
        if "\0" in line:
            raise TextError(f"{path}: line {number} holds a NUL character, as UTF-16 does. Save it as UTF-8.")
        if line.strip():
            yield number, line.rstrip("\n")


def _read(path: Path, stream: TextIO) -> Iterator[Sample]:
    lines = _lines(path, stream)
    first = next(lines, None)
    if first is None:
        return
    suffix, start = path.suffix.lower(), first[1].lstrip()
    is_json = suffix in (".json", ".jsonl", ".ndjson")
    if (
        start.rstrip() == "["
        or (start.startswith("[") and suffix == ".json")
        or (start.startswith('[{"') and not is_json)
    ):
        text = "\n" * (first[0] - 1) + first[1] + "\n" + stream.read(MAX_JSON_CHARACTERS)
        if stream.read(1):
            raise TextError(f"{path}: a JSON list may have {MAX_JSON_CHARACTERS:,} characters. Use JSON Lines.")
        for number, record in enumerate(_parse(path, 1, text), start=1):
            yield _sample(record, f"{path}: item {number}")
    elif is_json or start.startswith('{"'):
        for number, line in chain([first], lines):
            yield _sample(_parse(path, number, line), f"{path}: line {number}")
    else:
        yield from (line for _, line in chain([first], lines))


def _parse(path: Path, line: int, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise TextError(f"{path}: line {line + error.lineno - 1} is not valid JSON ({error.msg}). {_FORMS}") from error
    except (ValueError, RecursionError) as error:
        raise TextError(f"{path}: line {line} is nested too deeply or holds a huge number. {_FORMS}") from error


def _fields(record: Any, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise TextError(f"{where}: expected an object, got {record!r:.40}. {_FORMS}")
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _sample(record: Any, where: str) -> Sample:
    if isinstance(record, str):
        return _text(record, where)
    if isinstance(record, list):
        return _chat(record, where)
    fields = _fields(record, where)
    if (chat := _first(fields, _CHAT_FIELDS)) is not None:
        return _chat(chat, where)
    if (text := _first(fields, _TEXT_FIELDS)) is not None:
        return _text(text, where)
    prompt, answer = _first(fields, _PROMPT_FIELDS), _first(fields, _ANSWER_FIELDS)
    if prompt is None:
        raise TextError(f"{where}: none of the fields {list(record)!s:.200} holds text that is read. {_FORMS}")
    if isinstance(prompt, list):
        return _chat(prompt, where)
    prompt = _text(prompt, where)
    if "instruction" in fields and fields.get("input"):  # Alpaca's form
        prompt += "\n\n" + _text(fields["input"], where)
    turns = [("user", prompt), ("assistant", answer)]
    return [{"role": role, "content": _text(str(text), where)} for role, text in turns if prompt and text]


def _chat(messages: Any, where: str) -> Chat:
    if not isinstance(messages, list):
        raise TextError(f"{where}: messages must be a list of objects with role and content.")
    chat = []
    for message in messages:
        fields = _fields(message, where)
        role = _text(_first(fields, ("role", "from")), f"{where}: role").lower()
        content = _first(fields, ("content", "value", "text"))
        if isinstance(content, list):  # OpenAI's parts
            content = "".join(_text(_fields(part, where).get("text", ""), where) for part in content)
        chat.append({"role": _ROLES.get(role, role), "content": _text(content, f"{where}: content")})
    return chat


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise TextError(f"{where}: expected text, got {value!r:.40}. {_FORMS}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise TextError(f"{where}: the text holds half of a surrogate pair. Remove it.") from error
    return value if value.strip() else ""
