"""Typed calls between actors.

A client has the type of the actor's class, whose methods are all async, so mypy checks each call and an editor follows
it: `await remote(StoreActor, handle).announce(3)`.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

from ray.exceptions import RayTaskError

A = TypeVar("A")


class _Client:
    def __init__(self, send: Callable[..., Awaitable[Any]]) -> None:
        self._send = send

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):  # pickle and Ray look for such names
            raise AttributeError(method)
        return functools.partial(self._send, method)


def client(kind: type[A], send: Callable[..., Awaitable[Any]]) -> A:
    """A client whose every call becomes `send(method_name, *args, **kwargs)`."""
    return cast(A, _Client(send))


def remote(kind: type[A], handle: Any) -> A:
    """A client of a Ray actor, whose calls raise what the actor raised. It can be passed to other actors."""
    return client(kind, functools.partial(_send, handle))


async def _send(handle: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    try:
        return await getattr(handle, method).remote(*args, **kwargs)
    except RayTaskError as error:
        raise error.cause from None
