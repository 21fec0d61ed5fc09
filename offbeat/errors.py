"""The base class of every error whose message is written for the user."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class OffbeatError(Exception):
    """Bad input, or a run that cannot go on. The message names cause, place and remedy."""


@contextlib.contextmanager
def explain_os_errors() -> Iterator[None]:
    """Turn an error of the file system into an OffbeatError."""
    try:
        yield
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        raise OffbeatError(
            f"{error.filename or 'A file'}: {error.strerror}. Check the path, its permissions and the free space."
        ) from None
