"""CSV and TSV. Every cell stays text, so `007` stays `007`.

Column names are given as Python would spell them: `Ground Truth` is `ground_truth`.
"""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from offbeat.envs.data import limits
from offbeat.envs.data.dataset import Record
from offbeat.envs.data.header import find_header
from offbeat.envs.data.shape import Shape, plain_name
from offbeat.envs.data.text import lines
from offbeat.envs.protocol import TaskError

DELIMITERS = ",;\t|"


def read_table(path: str, encoding: str, shape: Shape, delimiters: str) -> Iterator[Record]:
    """`delimiters` are those to try, the likeliest first."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW))
    header = find_header(path, lines(path, encoding), shape, delimiters)
    if header is None:
        return
    skipped, delimiter, padded = header.skipped, header.delimiter, header.padded
    names = [plain_name(cell) for cell in header.cells]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise TaskError(f"{path}, line {skipped + 1}: two columns are named `{twice}`. Rename one.")
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded, "strict": not padded}
    if delimiter == "\t" and _quotes_are_text(itertools.islice(lines(path, encoding), skipped, None)):
        dialect["quoting"] = csv.QUOTE_NONE

    reader = csv.reader(itertools.islice(lines(path, encoding), skipped, None), **dialect)
    origin, number = f"{path}, line", skipped + 1
    try:
        for cells in reader:
            if padded:
                cells = [cell.strip() for cell in cells]
            # The header comes again where files were joined.
            if any(map(str.strip, cells)) and not _is_header(cells, names):
                if len(cells) < width or any(map(str.strip, cells[width:])):
                    raise TaskError(
                        f"{origin} {number}: the header on line {skipped + 1} names {width} columns, but the row that "
                        f"begins {cells[0][:20]!r} has {len(cells)}. "
                        f"Put quotes around any cell that holds {delimiter!r} or a line break, or remove the line."
                    )
                yield origin, number, {name: cell for name, cell in zip(names, cells, strict=False) if name}
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise TaskError(
            f'{origin} {number}: a quoted cell does not end properly ({error}). Write a quote inside a cell as "".'
        ) from None


def _is_header(cells: list[str], names: list[str]) -> bool:
    return len(cells) == len(names) and all(
        len(cell) < len(name) + 16 and plain_name(cell) == name for cell, name in zip(cells, names, strict=True)
    )


def _quotes_are_text(text: Iterable[str]) -> bool:
    """Most programs write TSV with no quoting at all. Spreadsheets quote, and then do so correctly."""
    try:
        for _ in csv.reader(text, delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        return "expected after" in str(error)
    return False
