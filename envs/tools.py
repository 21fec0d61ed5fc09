"""Plain functions as tools. Whatever goes wrong with a call is told to the policy, as the call's result."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from offbeat.envs.calling import Wants, invoke, suggest
from offbeat.envs.config import EnvConfig
from offbeat.envs.pool import Failed, Fault, Pool
from offbeat.envs.protocol import TaskError
from offbeat.envs.sandbox import Sandbox
from offbeat.envs.usercode import UserCode, names_code
from offbeat.models.messages import Message
from offbeat.models.tool_calls import Call, parse_calls

MOST_CALLS = 16  # in one turn
LONGEST_RESULT = 100_000  # characters; the rollout's token limits cut far sooner
_KINDS = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_KINDS |= {tuple: "array", set: "array", type(None): "null"}
_SECTION = re.compile(r"^(?:(?:Args|Arguments|Parameters|Returns?|Raises|Examples?):?$|:param |:returns?:)", re.M)
PYTHON = {
    "type": "function",
    "function": {
        "name": "python",
        "description": "Run a Python program and give what it prints. Nothing is kept between calls.",
        "parameters": {
            "type": "object",
            "properties": {"code": {"type": "string", "description": "The program."}},
            "required": ["code"],
        },
    },
}


def schema_of(function: Any, name: str) -> dict[str, Any]:
    """The JSON schema that chat templates expect, from the signature and a Google, NumPy or Sphinx docstring."""
    doc = inspect.getdoc(function) or ""
    summary = _SECTION.split(doc)[0]
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    properties = {}
    wants = Wants.of(function, name)
    for key in wants.names:
        hint = inspect.signature(function).parameters[key].annotation
        with contextlib.suppress(Exception):  # a name imported only for type checking leaves the argument untyped
            hint = eval(hint, scope) if isinstance(hint, str) else hint
        properties[key] = _type_schema(hint)
        heading = rf"{key} :.*\n(?=\s)|(?::param (?:\w+ )?)?{key}(?: \(.*?\))?:"
        if told := re.search(rf"^( *)(?:{heading})(.*(?:\n\1 +\S.*)*)", doc[len(summary) :], re.M):
            properties[key]["description"] = " ".join(told[2].split())
    parameters = {"type": "object", "properties": properties, "required": list(wants.required)}
    return {"type": "function", "function": {"name": name, "description": summary.strip(), "parameters": parameters}}


def _type_schema(hint: Any) -> dict[str, Any]:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Annotated:
        return _type_schema(parts[0])
    if origin is typing.Literal or (isinstance(hint, type) and issubclass(hint, enum.Enum)):
        values = list(parts) or [member.value for member in hint]
        return {**_union([_type_schema(type(value)) for value in values]), "enum": values}
    if origin in (typing.Union, types.UnionType):
        some = [_type_schema(part) for part in parts if part is not type(None)]
        return _union(some) | ({"nullable": True} if len(some) < len(parts) else {})
    if origin in (list, set) and parts:
        return {"type": "array", "items": _type_schema(parts[0])}
    return {"type": _KINDS[origin]} if isinstance(origin, type) and origin in _KINDS else {}


def _union(schemas: list[dict[str, Any]]) -> dict[str, Any]:
    if len(schemas) == 1 or not all("type" in schema for schema in schemas):
        return schemas[0] if len(schemas) == 1 else {}
    kinds = list(dict.fromkeys(schema["type"] for schema in schemas))
    return {"type": kinds[0] if len(kinds) == 1 else kinds}


def conform(name: str, value: Any, schema: dict[str, Any], untyped: bool = False) -> Any:
    """`value` as the schema's type, where that loses nothing: "3" will do for 3. Raises ValueError."""
    kinds = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])
    if isinstance(value, str) and "string" not in kinds and (kinds or untyped):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
    if value is None and schema.get("nullable"):
        return None
    if isinstance(value, float) and value.is_integer() and kinds == ["integer"]:
        value = int(value)
    kind = _KINDS[type(value)]
    if kinds and kind not in kinds and not (kind == "integer" and "number" in kinds):
        raise ValueError(f"`{name}` must be of type {' or '.join(kinds)}, not {kind}")
    if "enum" in schema and value not in schema["enum"]:
        raise ValueError(f"`{name}` must be one of {json.dumps(schema['enum'])}")
    if "items" in schema:
        return [conform(f"{name}[{index}]", item, schema["items"]) for index, item in enumerate(value)]
    return value


@dataclass(frozen=True)
class Tool:
    schema: dict[str, Any]
    code: UserCode | None  # None for the built-in `python`

    @classmethod
    def read(cls, spec: str, env: EnvConfig) -> Tool:
        if spec == "python":
            Sandbox(env.sandbox != "unsafe").check("the tool python")
            return cls(PYTHON, None)
        if not names_code(spec):
            raise TaskError(f"env.tools: no tool is named {spec!r}. Use file.py:function, or python.")
        code = UserCode.read(spec)
        Wants.of(code.load(), str(code))
        return cls(schema_of(code.load(), code.name), code)

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]

    def arguments(self, call: Call) -> dict[str, Any]:
        parameters = self.schema["function"]["parameters"]
        known = parameters["properties"]
        if unknown := [name for name in call.arguments if name not in known]:
            raise ValueError(f"there is no argument `{unknown[0]}` (it takes: {', '.join(known) or 'none'})")
        if missing := [name for name in parameters["required"] if name not in call.arguments]:
            raise ValueError(f"the argument `{missing[0]}` is missing")
        return {name: conform(name, value, known[name], call.untyped) for name, value in call.arguments.items()}

    def load(self) -> Callable[..., Any]:
        assert self.code is not None
        function = self.code.load()
        threads = ThreadPoolExecutor(1024)  # started only as calls overlap
        hints = {}
        with contextlib.suppress(Exception):
            hints = typing.get_type_hints(function)
        enums = {name: hint for name, hint in hints.items() if isinstance(hint, enum.EnumMeta)}

        async def call(arguments: dict[str, Any]) -> str:
            typed = {name: enums[name](value) if name in enums else value for name, value in arguments.items()}
            result = await invoke(threads, function, **typed)
            text = str(result) if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)
            return text[:LONGEST_RESULT]

        return call


class Toolbox:
    def __init__(self, tools: list[Tool], pool: Pool, env: EnvConfig) -> None:
        self._tools, self._pool, self._env = {tool.name: tool for tool in tools}, pool, env
        self._sandboxes = asyncio.Semaphore(env.processes)

    async def answer(self, final: str) -> list[Message]:
        """A message for each call in the text, in order. The calls run one after another."""
        calls = parse_calls(final, self._tools) if self._tools else []
        results = [await self._result(call) for call in calls[:MOST_CALLS]]
        if len(calls) > MOST_CALLS:
            results.append(f"Error: only the first {MOST_CALLS} calls of a turn are run.")
        return [
            {"role": "tool", "name": call.name, "content": result} for call, result in zip(calls, results, strict=False)
        ]

    async def _result(self, call: Call) -> str:
        if call.error:
            return f"Error: the tool call could not be read: {call.error}."
        if call.name not in self._tools:
            hint = suggest(call.name, self._tools)
            return f"Error: there is no tool `{call.name}`{hint}. The tools are: {', '.join(self._tools)}."
        tool = self._tools[call.name]
        try:
            arguments = tool.arguments(call)
        except ValueError as error:
            return f"Error: bad arguments for {tool.name}: {error}."
        if tool.code is None:
            return await self._python(arguments["code"])
        try:
            return await self._pool.call(tool, arguments, timeout=self._env.step_timeout, shared=True)
        except Failed as error:
            return f"Error: {error}"[:LONGEST_RESULT]
        except Fault as error:
            return f"Error: {tool.name} {error}."

    async def _python(self, code: str) -> str:
        sandbox = Sandbox(self._env.sandbox != "unsafe", min(self._env.step_timeout, Sandbox.timeout))
        async with self._sandboxes:
            result = await sandbox.run([code])
        notes = {"timeout": f"\nError: stopped after {sandbox.timeout:g} s.", "output": "\nError: too much output."}
        return (result.output[:LONGEST_RESULT] + notes.get(result.ending, "")).strip("\n")
