"""Functions and classes from the user's own files.

A reference carries the file's text, so that a node with no shared disk runs the same code, and so that a run knows the
file by its content.
"""

from __future__ import annotations

import difflib
import hashlib
import linecache
import os
import sys
import tokenize
import traceback
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offbeat.envs.protocol import TaskError


def names_code(spec: str) -> bool:
    """Whether `spec` has the form `file.py` or `file.py:name`."""
    return spec.endswith(".py") or ".py:" in spec


@dataclass(frozen=True)
class UserCode:
    path: str
    name: str  # empty where the user named the file alone
    source: str

    @classmethod
    def read(cls, spec: str) -> UserCode:
        """`spec` is `file.py` or `file.py:name`, absolute or relative to the current folder."""
        path, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
        try:
            with tokenize.open(path) as file:
                return cls(os.path.abspath(path), name, file.read())
        except OSError as error:
            raise TaskError(
                f"{path}: {error.strerror}. Name a Python file and what it defines: file.py:name."
            ) from None
        except (SyntaxError, UnicodeError) as error:
            raise TaskError(f"{path}: not readable as Python ({error}). Save it as UTF-8.") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source.encode()).hexdigest()

    def __str__(self) -> str:
        return f"{self.path}:{self.name}" if self.name else self.path

    def module(self) -> types.ModuleType:
        """The file, run once in this process. Its folder joins the import path, last, so that it hides nothing."""
        key = f"offbeat_user_{Path(self.path).stem.replace('.', '_')}_{self.digest[:12]}"
        if key in sys.modules:
            return sys.modules[key]
        folder = os.path.dirname(self.path)
        if folder not in sys.path:
            sys.path.append(folder)
        linecache.cache[self.path] = (len(self.source), None, self.source.splitlines(keepends=True), self.path)
        module = sys.modules[key] = types.ModuleType(key)
        module.__file__ = self.path
        try:
            exec(compile(self.source, self.path, "exec", dont_inherit=True), module.__dict__)
        except (Exception, SystemExit) as error:
            del sys.modules[key]
            raise TaskError(f"{self.describe(error)}. Fix the file so that it imports.") from None
        return module

    def load(self, *defaults: str) -> Any:
        """The named object or, where the user named none, the first of `defaults` that the file defines."""
        module = self.module()
        wanted = (self.name,) if self.name else defaults
        for name in wanted:
            if hasattr(module, name):
                return getattr(module, name)
        found = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        nearest = difflib.get_close_matches(self.name, found, 1) or found[:1] or ["name"]
        cause = f"defines no {' or '.join(wanted)}" if wanted else "no function is named"
        raise TaskError(
            f"{self.path}: {cause} (found: {', '.join(found) or 'nothing'}). Write {Path(self.path).name}:{nearest[0]}."
        )

    def describe(self, error: BaseException) -> str:
        """An exception in one line, placed at the last line of this file that it passed through."""
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == self.path]
        if isinstance(error, SyntaxError) and error.filename == self.path:
            return f"{self.path}, line {error.lineno}: SyntaxError: {error.msg}"
        place = f"{self.path}, line {lines[-1]}" if lines else self.path
        return f"{place}: {type(error).__name__}: {error}"
