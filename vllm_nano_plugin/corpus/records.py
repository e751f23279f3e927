"""JSON records as samples, under the field names that public data sets use."""

import json
from collections.abc import Iterator
from typing import Any

from ..errors import TextError

Chat = list[dict[str, str]]
Sample = str | Chat

FORMS = "Use UTF-8 text, or records that have a text, prompt or messages field; --text-field names another."

# In order of preference, and in any letter case.
_CHAT_FIELDS = ("messages", "conversations", "conversation", "chat")
_TEXT_FIELDS = ("text", "content", "body", "sentence")
_PROMPT_FIELDS = ("prompt", "question", "instruction", "query", "problem", "input")
_ANSWER_FIELDS = ("answer", "response", "completion", "output", "solution")
_LIST_FIELDS = ("data", "prompts", "texts", "questions", "samples", "examples")
_ROLE_FIELDS = ("role", "from")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


KNOWN_FIELDS = _CHAT_FIELDS + _TEXT_FIELDS + _PROMPT_FIELDS
USED_FIELDS = KNOWN_FIELDS + _ANSWER_FIELDS


def field_key(name: str) -> str:
    return name.strip().lower()


def samples_in(value: Any, where: str, field: str | None = None) -> Iterator[Sample]:
    """`value` is a record, a list of them, or an object that only wraps such a list."""
    if isinstance(value, dict):
        fields = _fields(value, where)
        if fields.keys().isdisjoint(_path_of(field, fields)[:1] if field else KNOWN_FIELDS):
            value = next((fields[name] for name in _LIST_FIELDS if isinstance(fields.get(name), list)), value)
    if isinstance(value, list) and not _is_chat(value):
        for number, record in enumerate(value, start=1):
            yield from _samples_of(record, f"{where}: item {number}", field)
    else:
        yield from _samples_of(value, where, field)


def _samples_of(record: Any, where: str, field: str | None) -> Iterator[Sample]:
    if field:
        yield from _named_samples(record, where, field)
        return
    request = _fields(record, where).get("body") if isinstance(record, dict) else None
    if not isinstance(request, dict):
        yield _sample(record, where)
        return
    # A line of a batch file. One request may hold several prompts, or several texts to embed.
    texts = _first(_fields(request, where), ("prompt", "input"))
    if isinstance(texts, list) and not _is_chat(texts):
        yield from (_sample({"prompt": text}, where) for text in texts)
    else:
        yield _sample(request, where)


def _path_of(field: str, fields: dict[str, Any]) -> list[str]:
    """Dots lead into nested records, unless they are part of a name."""
    key = field_key(field)
    return [key] if key in fields else key.split(".")


def _named_samples(record: Any, where: str, field: str) -> Iterator[Sample]:
    value = record
    for key in _path_of(field, _fields(record, where)):
        names = list(value) if isinstance(value, dict) else []
        if key not in map(field_key, names):
            raise TextError(f"{where}: there is no field {field!r}, only {names!s:.200}. Correct --text-field.")
        value = _fields(value, where).get(key, "")
    value = _decoded_chat(value)
    if _is_chat(value):
        yield _chat(value, where)
    else:
        yield from (_text(text, f"{where}: {field}") for text in (value if isinstance(value, list) else [value]))


def _decoded_chat(value: Any) -> Any:
    """A table's cell holds a chat as JSON."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        decoded = json.loads(value)
    except (ValueError, RecursionError):
        return value
    return decoded if _is_chat(decoded) else value


def _fields(record: Any, where: str) -> dict[str, Any]:
    if not isinstance(record, dict):
        raise TextError(f"{where}: expected an object, got {record!r:.40}. {FORMS}")
    return {field_key(key): value for key, value in record.items() if value is not None}


def _first(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields[name] for name in names if name in fields), None)


def _is_chat(value: Any) -> bool:
    """By the role itself, since records of other kinds have such fields too."""
    turn = value[0] if isinstance(value, list) and value else None
    role = _first(_fields(turn, ""), _ROLE_FIELDS) if isinstance(turn, dict) else None
    return isinstance(role, str) and role.lower() in ("system", "developer", "user", "assistant", *_ROLES)


def _sample(record: Any, where: str) -> Sample:
    if isinstance(record, str):
        return _text(record, where)
    if isinstance(record, list):
        return _chat(record, where)
    fields = _fields(record, where)
    if (chat := _first(fields, _CHAT_FIELDS)) is not None:
        return _chat(_decoded_chat(chat), where)
    text, prompt, answer = (_first(fields, names) for names in (_TEXT_FIELDS, _PROMPT_FIELDS, _ANSWER_FIELDS))
    if text is not None:
        text = _text(text, where)
        # Alpaca's `text` repeats the prompt and the answer. As a prompt, it would give the answer away.
        if not all(isinstance(part, str) and part and part in text for part in (prompt, answer)):
            return text
    if prompt is None:
        raise TextError(f"{where}: none of the fields {list(record)!s:.200} holds text that is read. {FORMS}")
    if isinstance(prompt, list):
        return _chat(prompt, where) + _answer(answer, where)
    prompt = _text(prompt, where)
    if "instruction" in fields and fields.get("input"):  # Alpaca's form
        prompt += "\n\n" + _text(fields["input"], where)
    return [{"role": "user", "content": prompt}, *_answer(answer, where)] if prompt else []


def _answer(value: Any, where: str) -> Chat:
    if value is None:
        return []
    if _is_chat(value):
        return _chat(value, where)
    text = _text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), where)
    return [{"role": "assistant", "content": text}] if text else []


def _chat(messages: Any, where: str) -> Chat:
    if not isinstance(messages, list):
        raise TextError(f"{where}: messages must be a JSON list of objects with role and content.")
    chat = []
    for message in messages:
        fields = _fields(message, where)
        role = _text(_first(fields, _ROLE_FIELDS), f"{where}: role").strip().lower()
        content = _first(fields, ("content", "value", "text"))
        if content is None and (calls := _first(fields, ("tool_calls", "function_call"))):
            content = json.dumps(calls, ensure_ascii=False)
        if isinstance(content, list):  # OpenAI's parts
            content = "".join(_text(_fields(part, where).get("text", ""), where) for part in content)
        chat.append({"role": _ROLES.get(role, role), "content": _text(content, f"{where}: content")})
    return chat


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise TextError(f"{where}: expected text, got {value!r:.40}. {FORMS}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise TextError(f"{where}: the text holds half of a surrogate pair. Remove it.") from error
    return value if value.strip() else ""
