"""Reading tool calls from the final text of a reply, in the formats that chat templates teach.

Text with a format's marker is a call, well formed or not. Unmarked JSON is a call only if it has a call's keys, so
that an answer written as JSON stays an answer.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

_DECODER = json.JSONDecoder(strict=False)  # models put raw newlines inside strings of code
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_UNMARKED = re.compile(r'\{\s*"(?:name|type|function|arguments|parameters)"\s*:')


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why it could not be read
    untyped: bool = False  # the format gives every argument as text


def parse_calls(text: str, tools: Collection[str] = ()) -> list[Call]:
    if "<tool_call>" in text:  # Hermes and Qwen
        blocks = [block.partition("</tool_call>")[0] for block in text.split("<tool_call>")[1:]]
        return [call for block in blocks for call in (_xml(block) if _is_xml(block) else _json(block))]
    if "<function=" in text:
        return _xml(text)
    if "[TOOL_CALLS]" in text:  # Mistral
        return [call for block in text.split("[TOOL_CALLS]")[1:] for call in _mistral(block)]
    if "<|python_tag|>" in text:  # Llama
        return _json(text.partition("<|python_tag|>")[2])
    return list(_unmarked(text, tools))


def before_calls(text: str) -> str:
    """What a reply says ahead of its first call."""
    marked = re.search(r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|python_tag\|>", text)
    start = marked or _UNMARKED.search(text)
    said = text[: start.start() if start else None].strip()
    return said if marked else re.sub(r"(```\w*)?\s*\[?$", "", said).strip()


def _is_xml(block: str) -> bool:
    return block.lstrip().startswith("<function=")


def _call(value: Any) -> Call:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return Call(error='a call is a JSON object with "name" and "arguments"')
    return _named(value["name"], next((value[key] for key in _ARGUMENT_KEYS if value.get(key) is not None), {}))


def _named(name: str, arguments: Any) -> Call:
    """A call of `name`. Its arguments are an object, or the JSON text of one."""
    try:
        value = _DECODER.raw_decode(arguments.strip() or "{}")[0] if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        return Call(name, error=f"the arguments are not valid JSON ({error})")
    return Call(name, value) if isinstance(value, dict) else Call(name, error="the arguments must be a JSON object")


def _json(block: str) -> list[Call]:
    """One call, a list of them, or several in a row."""
    block = re.sub(r"^```\w*", "", block.strip()).strip()
    calls: list[Call] = []
    while not calls or block.startswith("{"):
        try:
            value, end = _DECODER.raw_decode(block)
        except (ValueError, RecursionError) as error:
            return [*calls, Call(error=f"it is not valid JSON ({error})")]
        calls += map(_call, value if value and isinstance(value, list) else [value])
        block = block[end:].lstrip(";, \r\n")
    return calls


def _mistral(block: str) -> list[Call]:
    named = re.match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?(?=\s*\{)", block)
    return [_named(named[1], block[named.end() :])] if named else _json(block)


def _xml(text: str) -> list[Call]:
    calls = []
    for block in text.split("<function=")[1:]:
        name, _, rest = block.partition(">")
        body, closed, _ = rest.partition("</function>")
        if not closed:
            calls.append(Call(error="</function> is missing"))
        elif body.strip() and not body.lstrip().startswith("<parameter="):  # Llama puts JSON here
            calls.append(_named(name.strip(), body))
        else:
            pairs = [part.partition("</parameter>")[0].partition(">") for part in body.split("<parameter=")[1:]]
            arguments = {key.strip(): value.removeprefix("\n").removesuffix("\n") for key, _, value in pairs}
            calls.append(Call(name.strip(), arguments, untyped=True))
    return calls


def _unmarked(text: str, tools: Collection[str]) -> Iterator[Call]:
    position, failures = 0, 0
    while failures < 32 and (start := _UNMARKED.search(text, position)):  # each failure may read the whole text
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            position, failures = start.end(), failures + 1
            name = re.match(r'\{\s*"name"\s*:\s*"([^"]*)"', text[start.start() : position + 200])
            if name and name[1] in tools:
                yield Call(name[1], error=f"it is not valid JSON ({error})")
            continue
        inner = value["function"] if isinstance(value.get("function"), dict) else value
        if isinstance(inner.get("name"), str) and (inner["name"] in tools or inner.keys() & _ARGUMENT_KEYS):
            yield _call(inner)
