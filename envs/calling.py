"""Calling the user's functions: they get, by name, what their signature asks for."""

from __future__ import annotations

import asyncio
import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from offbeat.envs.protocol import TaskError


@dataclass(frozen=True)
class Wants:
    """The parameters of a function."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    everything: bool  # it takes **kwargs

    @classmethod
    def of(cls, function: Any, place: str) -> Wants:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise TaskError(f"{place} is a {type(function).__name__}. Name a Python function.") from None
        if any(p.kind is p.POSITIONAL_ONLY for p in parameters):
            raise TaskError(f"{place}: arguments are passed by name. Remove the `/` from its signature.")
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            tuple(p.name for p in named),
            tuple(p.name for p in named if p.default is p.empty),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def check(self, place: str, known: Iterable[str], source: str, columns: Iterable[str]) -> None:
        known, columns = list(known), list(columns)
        for name in self.required:
            if name not in known and name not in columns:
                raise TaskError(
                    f"{place}: nothing supplies its parameter `{name}`{suggest(name, known + columns)}. "
                    f"It can ask for {', '.join(known)} and the columns of {source} (found: {', '.join(columns)}). "
                    "Rename the parameter, or give it a default."
                )

    def check_options(self, place: str, options: Iterable[str]) -> None:
        for name in options:
            if not self.everything and name not in self.names:
                raise TaskError(
                    f"{place} has no option `{name}`{suggest(name, self.names)}. "
                    f"It takes: {', '.join(self.names) or 'none'}."
                )

    def pick(self, offered: Mapping[str, Any], absent: Any = None) -> dict[str, Any]:
        """Keyword arguments. A required column that this row lacks is `absent`."""
        chosen = offered if self.everything else {name: offered[name] for name in self.names if name in offered}
        return {**dict.fromkeys(self.required, absent), **chosen}


def suggest(name: Any, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(name), list(choices), 1)
    return f" (did you mean `{nearest[0]}`?)" if nearest else ""


def one_line(text: str, limit: int = 500) -> str:
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__)))


async def invoke(thread: Executor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await a coroutine function here, or run a plain one on `thread` so that it blocks nobody."""

    def run() -> Any:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:  # a future cannot carry this one, and would never finish
            raise RuntimeError("StopIteration").with_traceback(error.__traceback__) from None

    result = run() if is_async(function) else await asyncio.wrap_future(thread.submit(run))
    return await result if inspect.isawaitable(result) else result
