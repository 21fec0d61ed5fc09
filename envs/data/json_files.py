"""JSON and JSON Lines. The content decides which, because people use either name for both."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from offbeat.envs.data import limits
from offbeat.envs.data.dataset import TOO_DEEP, Record
from offbeat.envs.data.shape import Shape, parsed, plain_name
from offbeat.envs.data.text import lines
from offbeat.envs.protocol import TaskError

SPACE = re.compile(r"\s*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f'the key "{key}" occurs twice in one object')
    return result


_decoder = json.JSONDecoder(object_pairs_hook=_object)


def read_json(path: str, encoding: str, shape: Shape) -> Iterator[Record]:
    filled = (line for line in lines(path, encoding, limits.MAX_DOCUMENT) if line.strip())
    first, second = next(filled, "").strip(), next(filled, None)
    if second and first.startswith("{") and first.endswith("}") and isinstance(parsed(first), dict):
        return _read_lines(path, encoding)
    return _read_document(path, _whole(path, lines(path, encoding, limits.MAX_DOCUMENT)), shape)


def _read_lines(path: str, encoding: str) -> Iterator[Record]:
    origin = f"{path}, line"
    for number, line in enumerate(lines(path, encoding), 1):
        line, position = line.strip(), 0
        while position < len(line):  # two rows share a line where files without a last line ending were joined
            value, position = _value(path, line, position, number)
            yield origin, number, value


def _whole(path: str, pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > limits.MAX_DOCUMENT:
            raise TaskError(f"{path}: past the limit of {limits.MAX_DOCUMENT:,} characters. Write one row a line.")
    return "".join(kept)


def _read_document(path: str, text: str, shape: Shape) -> Iterator[Record]:
    """Objects, or lists of them, one after another. A list is decoded an element at a time."""
    origin, position, number, counted, in_list = f"{path}, line", _skip(text, 0), 1, 0, False
    while position < len(text):
        if text[position] == ("]" if in_list else "["):
            position, in_list = _skip(text, position + 1), not in_list
            continue
        number, counted = number + text.count("\n", counted, position), position
        start = position
        value, position = _value(path, text, position, 1)
        alone = not in_list and start == _skip(text, 0) and position == len(text)
        if alone and isinstance(value, dict) and (rows := _unwrap(path, value, shape)) is not None:
            yield from ((f"{path}, row", index, row) for index, row in enumerate(rows, 1))
            return
        yield origin, number, value
        if in_list and text.startswith(",", position):
            position = _skip(text, position + 1)
    if in_list:
        last = text.count("\n", 0, len(text.rstrip())) + 1
        raise TaskError(f"{path}, line {last}: the list of rows never closes, so the file is cut off. Copy it again.")


def _unwrap(path: str, document: dict[str, Any], shape: Shape) -> list[Any] | None:
    """The rows of `{"data": [rows]}` or of a table stored by column; None where the document is itself one row."""
    wanted = shape.prompt_columns()
    prompts = next((value for key, value in document.items() if plain_name(key) in wanted), None)
    if prompts is None:
        tables = [key for key, value in document.items() if isinstance(value, list) and _holds_rows(value)]
        if len(tables) > 1:
            raise TaskError(f"{path}: holds several lists of rows ({', '.join(tables)}). Save each in its own file.")
        return document[tables[0]] if tables else None
    if any(type(column) is not type(prompts) for column in document.values()):
        return None
    if isinstance(prompts, list) and not _holds_rows(prompts):
        keys: Iterable[Any] = range(len(prompts))
    elif isinstance(prompts, dict) and all(key.isdigit() for key in prompts):  # as pandas writes by default
        keys = prompts
    else:
        return None
    try:
        if all(len(column) == len(prompts) for column in document.values()):
            return [{name: column[key] for name, column in document.items()} for key in keys]
    except KeyError:
        pass
    raise TaskError(f"{path}: its columns do not hold the same rows. Write a list with one object a row.")


def _holds_rows(values: list[Any]) -> bool:
    return bool(values) and isinstance(values[0], dict)


def _skip(text: str, position: int) -> int:
    return SPACE.match(text, position).end()  # type: ignore[union-attr]


def _value(path: str, text: str, position: int, first_line: int) -> tuple[Any, int]:
    """The value at `position`, and where the next one starts."""
    try:
        value, end = _decoder.raw_decode(text, position)
        return value, end if end == len(text) else _skip(text, end)
    except json.JSONDecodeError as error:
        position = error.pos
        near = text[max(position - error.colno + 1, position - 20) : position + 20].partition("\n")[0]
        cause = f"not valid JSON at column {error.colno}, near {near!r}: {error.msg.removesuffix(' at')}. Correct it."
    except RecursionError:
        cause = TOO_DEEP
    except ValueError as error:
        cause = f"{error}. Correct or remove the row."
    line = first_line + text.count("\n", 0, position)
    raise TaskError(f"{path}, line {line}: {cause}")
