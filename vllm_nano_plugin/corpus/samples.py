"""Reads plain text, JSON Lines or a JSON document, a sample at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ..checkpoint.files import PathLike
from ..errors import TextError
from .records import FORMS, Sample, samples_in

MAX_LINE_CHARACTERS = 1 << 24
MAX_JSON_CHARACTERS = 1 << 28

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
_ARCHIVE_SUFFIXES = (".gz", ".zip", ".zst", ".bz2", ".xz")
# Brackets up to a quotation mark or the line's end. Prose may open with "[1]" or "{{".
_JSON_START = re.compile(r'\s*((\[\s*){0,2}\{|\[)\s*("|$)')
_NOT_SPACE = re.compile(r"\S")


def read_samples(file: PathLike) -> Iterator[Sample]:
    """Each line of plain text, or each record. Blank ones are skipped, and a file with none is an error."""
    path = Path(file).expanduser()
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise TextError(f"{path}: tables are not read. {FORMS}")
    if path.suffix.lower() in _ARCHIVE_SUFFIXES:
        raise TextError(f"{path} is compressed. Unpack it first.")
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
        raise TextError(f"{path}: the file holds no text. {FORMS}")


def check_samples(file: PathLike) -> None:
    """Refuse a missing or unreadable file by its first sample. Call it before a model's long download."""
    next(read_samples(file))


def _read(path: Path, stream: TextIO) -> Iterator[Sample]:
    first = next(filter(str.strip, _bounded_lines(stream)), "")
    stream.seek(0)
    if path.suffix.lower() not in _JSON_SUFFIXES and not _JSON_START.match(first):
        yield from (line for _, line in _lines(path, stream))
        return
    for number, value in (_json_lines if _is_whole_value(first) else _json_document)(path, stream):
        yield from samples_in(value, f"{path}: line {number}")


def _bounded_lines(stream: TextIO) -> Iterator[str]:
    return iter(lambda: stream.readline(MAX_LINE_CHARACTERS), "")


def _lines(path: Path, stream: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(_bounded_lines(stream), start=1):
        if len(line) == MAX_LINE_CHARACTERS:
            raise TextError(f"{path}: line {number} is longer than {MAX_LINE_CHARACTERS:,} characters. Split it.")
        if "\0" in line:
            raise TextError(f"{path}: line {number} holds a NUL character, as UTF-16 does. Save it as UTF-8.")
        if line.strip():
            yield number, line.rstrip("\n")


def _is_whole_value(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _json_lines(path: Path, stream: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in _lines(path, stream):
        with _naming_the_line(path, number):
            value = json.loads(line)
        yield number, value


def _json_document(path: Path, stream: TextIO) -> Iterator[tuple[int, Any]]:
    """Values that span lines, each with its first line. jq writes several in a row."""
    text = stream.read(MAX_JSON_CHARACTERS)
    if stream.read(1):
        raise TextError(
            f"{path}: its first line is not a whole JSON record, and a JSON document may have "
            f"{MAX_JSON_CHARACTERS:,} characters. Use JSON Lines."
        )
    decoder, number, start, end = json.JSONDecoder(), 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        number, start = number + text.count("\n", start, found.start()), found.start()
        with _naming_the_line(path, 1):
            value, end = decoder.raw_decode(text, start)
        yield number, value


@contextmanager
def _naming_the_line(path: Path, first: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise TextError(f"{path}: line {first + error.lineno - 1} is not valid JSON ({error.msg}). {FORMS}") from error
    except (ValueError, RecursionError) as error:
        raise TextError(f"{path}: line {first} is nested too deeply or holds a huge number. {FORMS}") from error
