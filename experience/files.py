"""Files that are written once, whole or not at all, and only by the store that owns the folder."""

from __future__ import annotations

import errno
import os
import uuid
from pathlib import Path

from experience.config import StoreError

_NO_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS)


def write_once(path: Path, data: bytes | memoryview, replace: bool = False) -> None:
    """Raises FileExistsError if `path` exists, unless it is to be replaced. Readers skip names with a leading dot."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with aside.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(aside, path)
    except OSError as error:
        if error.errno in _NO_LINKS and not replace and aside.exists():
            raise StoreError(
                f"{path}: this file system has no hard links, which keep a file from being written twice. Set run.dir "
                "to a local disk or a network file system, not a mounted bucket."
            ) from None
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        aside.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Lease:
    """The right to write. Each store takes the next number, which ends the lease of every earlier one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = max((int(path.name) for path in folder.glob("[0-9]*")), default=0) + 1
        try:
            write_once(folder / f"{self._number:06d}", b"")
        except FileExistsError:
            self._refuse()

    def check(self) -> None:
        if (self._folder / f"{self._number + 1:06d}").exists():
            self._refuse()

    def _refuse(self) -> None:
        raise StoreError(f"{self._folder.parent}: another process has taken over this run. Let that one go on.")
