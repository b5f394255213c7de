"""Parse the rows and headers of CSV files."""

import collections
import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from uapjax.errors import InputError

DELIMITERS = ",;\t|"
# Normalised column names, in order of preference.
_LABEL_COLUMN_NAMES = [
    *["label", "labels", "truelabel", "class", "classname", "classid", "category", "wnid"],
    *["synset", "finelabel", "digit", "target"],
]


class Row(NamedTuple):
    line_number: int  # from 1
    cells: list[str]


def parse_rows(path: Path, lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    """Yield the non-empty rows, with whitespace stripped from each cell."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = list(map(str.strip, raw_cells))
            if any(cells):
                yield Row(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"{path} is not a readable CSV file: {error}") from error


def normalize_header(header: Row) -> list[str]:
    """Return the column names in lower case, without spaces or punctuation."""
    return [re.sub(r"[\W_]", "", cell.lower()) for cell in header.cells]


def check_unique_columns(path: Path, header: Row, column_names: Iterable[str]) -> None:
    """Raise `InputError` if one of the normalised `column_names` occurs twice in `header`."""
    counts = collections.Counter(normalize_header(header))
    for name in column_names:
        if counts[name] > 1:
            raise InputError(f"{path}, line {header.line_number}: two columns are named {name!r}")


def find_label_column(path: Path, header: Row) -> int | None:
    """Return the index of the label column, or None if `header` has none."""
    column_names = normalize_header(header)
    for name in _LABEL_COLUMN_NAMES:
        if name in column_names:
            check_unique_columns(path, header, [name])
            return column_names.index(name)
    return None
