"""Checks config dataclasses against their annotations with pydantic, and words its errors for the user.

pydantic is imported only when something is checked. Declaring or unpickling a config does not load it, so a learner or
an engine runs where it is not installed, and a reward's process starts without it.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from typing_extensions import is_typeddict

from offbeat.errors import OffbeatError

if TYPE_CHECKING:
    from pydantic import GetCoreSchemaHandler, TypeAdapter
    from pydantic_core import CoreSchema, ErrorDetails

T = TypeVar("T")


class Allowed:
    """Annotates a field with constraints of `pydantic.Field`, and with the words that an error offers as the remedy."""

    def __init__(self, wording: str, **constraints: Any) -> None:
        self.wording, self.constraints = wording, constraints

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        from pydantic import Field
        from pydantic_core import core_schema

        schema = handler.generate_schema(Annotated[source, Field(**self.constraints)])
        return core_schema.custom_error_schema(schema, "not_allowed", custom_error_message=self.wording)


def name_or_code(names: tuple[str, ...]) -> Allowed:
    """Allows one of the built-in `names`, or a reference to the user's code, which is checked when it is loaded."""
    return Allowed(f"{', '.join(names)} or file.py:function", pattern=re.compile(rf"^({'|'.join(names)}|.+:[^:]+)\Z"))


class RuleError(ValueError):
    """Raised by `check_rules`, with a key of the section and the rest of a sentence about it."""


class Config:
    """Base of a config dataclass. Types are strict, unknown keys are refused, and floats are finite by default."""

    __pydantic_config__: ClassVar[dict[str, Any]] = {"strict": True, "extra": "forbid", "allow_inf_nan": False}
    remedies: ClassVar[Mapping[str, str]] = {}  # for unknown keys that need more than the nearest spelling

    def check_rules(self) -> None:
        """Check the rules that involve several fields, once each field is valid. Raises RuleError."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        from pydantic_core import core_schema

        schema = handler(source)
        handler.resolve_ref_schema(schema)["strict"] = False  # type: ignore[index]  # a mapping stands for an instance
        return core_schema.no_info_after_validator_function(lambda config: config.check_rules() or config, schema)


PositiveInt = Annotated[int, Allowed("a whole number, 1 or more", ge=1)]
NonNegativeInt = Annotated[int, Allowed("a whole number, 0 or more", ge=0)]
PositiveFloat = Annotated[float, Allowed("a finite number above 0", gt=0)]
NonNegativeFloat = Annotated[float, Allowed("a finite number, 0 or more", ge=0)]
Fraction = Annotated[float, Allowed("a number from 0 to 1", ge=0, le=1)]
PositiveFraction = Annotated[float, Allowed("a number above 0 and at most 1", gt=0, le=1)]
NonEmptyStr = Annotated[str, Allowed("text that is not empty", min_length=1)]

_UNKNOWN_KEY = ("unexpected_keyword_argument", "invalid_key")
_WORDING = {  # by the type of pydantic's error
    "bool_type": "true or false",
    "finite_number": "a finite number",
    "int_type": "a whole number",
    "float_type": "a number",
    "string_type": "text",
    "list_type": "a list, as in [a, b]",
    "dict_type": "a mapping, as in {key: value}",
}


def validate(
    kind: Callable[..., T],
    values: Any,
    prefix: str = "",
    place: Callable[[str], str] | str = "",
    error: type[OffbeatError] = OffbeatError,
) -> T:
    """Build a `kind` from a mapping, or raise `error` about the first wrong value.

    `prefix` is the dotted path to the mapping. `place` says where it was written, or where a given key was.
    """
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python(values)
    except ValidationError as failure:
        raise error(_message(kind, failure.errors(), prefix, place)) from None


def check_keys(kind: type, values: Any, prefix: str, place: str) -> None:
    """Refuse unknown keys, and sections that are no mappings, in a config whose values are not final yet."""
    from pydantic import ValidationError

    try:
        _adapter(kind).validate_python(values)
    except ValidationError as failure:
        if errors := [each for each in failure.errors() if each["type"] in (*_UNKNOWN_KEY, "dataclass_type")]:
            raise OffbeatError(_message(kind, errors, prefix, place)) from None


@functools.cache
def declared_keys(kind: Any) -> dict[str, Any]:
    """The keys of a section with their types, less any `| None`. A type that is no section has none."""
    if not (dataclasses.is_dataclass(kind) or is_typeddict(kind)):
        return {}
    hints = {name.rstrip("_"): hint for name, hint in typing.get_type_hints(kind).items() if not hasattr(Config, name)}
    return {name: hint.__args__[0] if type(None) in typing.get_args(hint) else hint for name, hint in hints.items()}


def declared_type(kind: Any, key: str) -> Any:
    """The type of a dotted key, or None if it is not declared."""
    for name in filter(None, key.split(".")):
        kind = declared_keys(kind).get(name)
    return kind


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _message(kind: Any, errors: list[ErrorDetails], prefix: str, place: Callable[[str], str] | str) -> str:
    """One of pydantic's errors as place, key, value and remedy. A misspelt key comes first, as it may cause others."""
    error = min(errors, key=lambda each: each["type"] not in _UNKNOWN_KEY)
    path, context = [str(name) for name in error["loc"]], error.get("ctx", {})
    wanted = context.get("expected") or _WORDING.get(error["type"], error["msg"])
    rest = f"is {error['input']!r}. Give {wanted}."
    if isinstance(rule := context.get("error"), RuleError):
        path, rest = [*path, rule.args[0]], rule.args[1]
    elif error["type"] == "dataclass_type":
        keys = declared_keys(declared_type(kind, ".".join(path)))
        rest = f"is {error['input']!r}. Give a mapping; its keys are {', '.join(keys)}."
    elif error["type"] == "missing":
        missing = [prefix + ".".join(map(str, each["loc"])) for each in errors if each["type"] == "missing"]
        rest = f"is missing. Set {' and '.join(missing)}."
    elif path[-1:] == ["[key]"]:
        path, rest = path[:-2], f"has the key {error['input']!r}. Give {wanted}."
    key = (prefix + ".".join(path)).rstrip(".")
    unknown = error["type"] in (*_UNKNOWN_KEY, "extra_forbidden")
    message = f"unknown key {key}. {_key_remedy(kind, path, prefix)}" if unknown else f"{key} {rest}"
    return f"{place(key) if callable(place) else place}: {message}" if place else message


def _key_remedy(kind: type, path: list[str], prefix: str) -> str:
    """What to write for an unknown key: a near key of its section, the same key in another, or the section's keys."""
    *section, name = path
    remedies, known = getattr(kind, "remedies", {}), declared_keys(declared_type(kind, ".".join(section)))
    if remedy := remedies.get(".".join(path)):
        return remedy
    here = {each: f"Did you mean {prefix}{'.'.join([*section, each])}?" for each in known}
    anywhere = {key.rpartition(".")[2]: f"Did you mean {prefix}{key}?" for key in reversed(list(_all_keys(kind)))}
    for guesses, cutoff in (here, 0.75), (anywhere | remedies, 0.85), (here, 0.5):
        if nearest := difflib.get_close_matches(name, guesses, 1, cutoff):
            return guesses[nearest[0]]
    return f"The keys here are {', '.join(known)}." if known else "Remove it."


def _all_keys(kind: type, prefix: str = "") -> Iterator[str]:
    for name, hint in declared_keys(kind).items():
        yield from _all_keys(hint, f"{prefix}{name}.") if declared_keys(hint) else [prefix + name]
