"""The one error that users see. Each package below has its own, and they become this one at the public functions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from actors.config import PLAIN_ERRORS


class OffbeatError(Exception):
    """Bad input, or a run that cannot go on. The message names cause, place and remedy."""


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except PLAIN_ERRORS as error:
        raise OffbeatError(str(error)) from None
    except OSError as error:
        if error.errno is None or isinstance(error, BrokenPipeError):
            raise
        raise OffbeatError(
            f"{error.filename or 'A file'}: {error.strerror}. Check the path, its permissions and the free space."
        ) from None
