"""Text files as people save them: gzipped or not, in UTF-8, UTF-16 or Windows-1252, with any line ending.

An encoding is guessed only where the guess is safe. A file that might be misread is refused.
"""

from __future__ import annotations

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from typing import IO, cast

from offbeat.envs.data import limits
from offbeat.envs.protocol import TaskError

MARKS = (  # UTF-32 first: its little-endian mark begins like UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a bad byte
# What other code pages look like when read as Windows-1252: whole words of accents, or symbols and capitals in a word.
NOT_WESTERN = re.compile(r"[^\x00-\x7f\xa0…—]{4}|[a-z][À-ÖØ-ÞŠŒŽŸ‚ƒ†‡ˆ‰˜¡-¬¯³¸¹¼-¿][a-z]|[a-z][À-ÖØ-ÞŠŒŽŸ]")
ENCODING_REMEDY = "Save it as UTF-8, or name its encoding in the source: options: {encoding: cp1251}."


def find_encoding(path: str) -> str:
    with _open(path) as file:
        head = file.read(4096)
    for mark, encoding in MARKS:
        if head.startswith(mark):
            return encoding
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TaskError(f"{path}: this is a workbook or a zip archive, not text. Save it as CSV, or unpack it.")
    if head.count(0) > len(head) / 8:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"

    first_bad, holds_utf8 = 0, False
    for number, line in enumerate(_decoded(path, "utf-8"), 1):
        if not line.isascii():
            rest, bad = UNDECODED.subn("", line)
            first_bad = first_bad or (number if bad else 0)
            holds_utf8 = holds_utf8 or not rest.isascii()
    if not first_bad:
        return "utf-8"
    if holds_utf8 or any(NOT_WESTERN.search(line) or UNDECODED.search(line) for line in _decoded(path, "cp1252")):
        raise TaskError(f"{path}, line {first_bad}: not UTF-8, and the encoding cannot be told. {ENCODING_REMEDY}")
    logging.getLogger(__name__).warning("%s, line %d: not UTF-8, so the file is read as Windows-1252.", path, first_bad)
    return "cp1252"


def lines(path: str, encoding: str, longest: int | None = None) -> Iterator[str]:
    """Each line, ending in `\\n` whatever the file has. Unicode's other line separators are ordinary characters."""
    for number, line in enumerate(_decoded(path, encoding, longest or limits.MAX_ROW), 1):
        if not line.isascii():
            if UNDECODED.search(line):
                raise TaskError(f"{path}, line {number}: not valid {encoding}. {ENCODING_REMEDY}")
            line = line.lstrip("\ufeff")  # on any line: files are joined with `cat`
        if "\0" in line:
            raise TaskError(f"{path}, line {number}: holds a NUL byte, so it is damaged or not text. {ENCODING_REMEDY}")
        if line != "\x1a":  # the end-of-file mark of DOS tools
            yield line


def _open(path: str) -> IO[bytes]:
    with open(path, "rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else open(path, "rb")


def _decoded(path: str, encoding: str, longest: int | None = None) -> Iterator[str]:
    longest, number = longest or limits.MAX_DOCUMENT, 1
    try:
        with _open(path) as raw, io.TextIOWrapper(raw, encoding, errors="surrogateescape") as file:
            while line := file.readline(longest + 1):
                if len(line) > longest:
                    raise TaskError(
                        f"{path}, line {number}: longer than the limit of {longest:,} characters. "
                        "Write one row a line, or shorten the row."
                    )
                yield line
                number += 1
    except UnicodeError:
        raise TaskError(f"{path}, after line {number - 1}: not valid {encoding}. {ENCODING_REMEDY}") from None
    except LookupError:
        raise TaskError(f"{path}: there is no text encoding named {encoding!r}. {ENCODING_REMEDY}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise TaskError(f"{path}, after line {number - 1}: damaged gzip data ({error}). Copy it again.") from None
