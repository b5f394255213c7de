"""Read a CSV file with one square greyscale image in each row, such as Kaggle's MNIST."""

import functools
import itertools
import logging
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from uapjax.data.sources import ArraySource
from uapjax.data.tables import (
    DELIMITERS,
    Row,
    check_unique_columns,
    find_label_column,
    normalize_header,
    parse_rows,
)
from uapjax.data.text import read_text
from uapjax.errors import InputError

log = logging.getLogger("uapjax")
_MAX_BYTES = 2**30
_SAMPLE_LINE_COUNT = 50  # the delimiter is inferred from this many lines
_SAMPLE_ROW_COUNT = 1000  # the columns are inferred from this many rows
_MIN_PIXEL_COUNT = 16
_PIXEL_COLUMN_NAME = re.compile(r"(?:pixel|pix|px|p|x)?(\d+)(?:x(\d+))?")  # pixel12, 12 or 3x4


def is_pixel_table(path: Path) -> bool:
    """Return whether a line in the first 64 KiB has at least 64 cells."""
    with path.open("rb") as file:
        lines = file.read(2**16).splitlines()
    return any(line.count(delimiter) >= 63 for line in lines for delimiter in DELIMITERS.encode())


def open_pixel_table(path: Path) -> ArraySource:
    """Open a table whose header and label column are both optional."""
    lines = read_text(path, _MAX_BYTES).split("\n")
    delimiter = max(
        reversed(DELIMITERS),
        key=lambda delimiter: max(line.count(delimiter) for line in lines[:_SAMPLE_LINE_COUNT]),
    )
    rows = itertools.dropwhile(  # skip title rows
        lambda row: sum(map(bool, row.cells)) < _MIN_PIXEL_COUNT, parse_rows(path, lines, delimiter)
    )
    sample = list(itertools.islice(rows, _SAMPLE_ROW_COUNT))
    if not sample:
        raise InputError(
            f"{path} contains no rows of pixels; if it is a label table, pass it as --labels and "
            "the directory of images as the data"
        )
    first_row = sample[0]
    data_sample, pixel_columns, label_column = _infer_layout(path, sample)
    images = []
    label_by_line = {}
    for line_number, cells in itertools.chain(data_sample, rows):
        if any(cells[len(first_row.cells) :]):
            raise InputError(
                f"{path}, line {line_number}: there are more cells than on line "
                f"{first_row.line_number}"
            )
        cells += [""] * (len(first_row.cells) - len(cells))
        pixels = np.fromiter(map(_parse_number, cells), np.float32)[pixel_columns]
        is_valid = (pixels >= 0) & (pixels <= 255)
        if not is_valid.all():
            cell = cells[pixel_columns[is_valid.argmin()]]
            raise InputError(f"{path}, line {line_number}: {cell!r} is not a pixel from 0 to 255")
        images.append(pixels)
        label_by_line[line_number] = "" if label_column is None else cells[label_column]
    if not images:
        raise InputError(f"{path} has a header but no images")
    side = math.isqrt(len(pixel_columns))
    pixels = _rescale_pixels(np.reshape(images, (-1, side, side, 1)))
    return ArraySource(pixels, _parse_labels(path, label_by_line))


@functools.lru_cache(4096)
def _parse_number(cell: str) -> float:
    """Parse a number with a decimal point or comma. Return NaN for any other text."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _is_square_image(pixel_count: int) -> bool:
    return pixel_count >= _MIN_PIXEL_COUNT and math.isqrt(pixel_count) ** 2 == pixel_count


def _infer_layout(path: Path, rows: list[Row]) -> tuple[list[Row], np.ndarray, int | None]:
    """Return `rows` without a header, the indices of the pixel columns, and the label column."""
    first_row = rows[0]
    values = np.array([_parse_number(cell) for cell in first_row.cells if cell])
    is_range = (np.diff(values[~np.isnan(values)]) == 1).all()  # pandas' default column names
    if is_range or np.isnan(values).mean() > 0.5:
        pixel_columns, label_column = _parse_header(path, first_row)
        rows = rows[1:]
    else:
        width = len(first_row.cells)
        pixel_columns = sorted({i for row in rows for i, x in enumerate(row.cells[:width]) if x})
        label_column = None
    if label_column is None and _is_square_image(len(pixel_columns) - 1):
        # The label is in the first column, unless only that column looks like a black corner pixel.
        full_rows = [row for row in rows if len(row.cells) > pixel_columns[-1]] or [first_row]
        is_label_last = (
            _compute_zero_fraction(full_rows, pixel_columns[0]) > 0.95
            and _compute_zero_fraction(full_rows, pixel_columns[-1]) <= 0.5
        )
        label_column = pixel_columns.pop(-1 if is_label_last else 0)
    if not _is_square_image(len(pixel_columns)):
        raise InputError(
            f"{path}, line {first_row.line_number}: {len(pixel_columns)} columns are not a square "
            "image; name the columns label, pixel0, pixel1 and so on"
        )
    return rows, np.array(pixel_columns), label_column


def _compute_zero_fraction(rows: list[Row], column: int) -> float:
    return sum(_parse_number(row.cells[column]) == 0 for row in rows) / len(rows)


def _parse_header(path: Path, header: Row) -> tuple[list[int], int | None]:
    """Return the pixel columns, sorted by the numbers in their names, and the label column."""
    names = normalize_header(header)
    label_column = find_label_column(path, header)
    position_by_column = {
        column: [int(number) for number in match.groups("0")]
        for column, match in enumerate(map(_PIXEL_COLUMN_NAME.fullmatch, names))
        if match
    }
    check_unique_columns(path, header, (names[column] for column in position_by_column))
    other_names = [
        name for name in names if name not in ("", "id") and not _PIXEL_COLUMN_NAME.fullmatch(name)
    ]
    if label_column is None and other_names:
        log.warning(
            "no accuracy: %s has no column 'label', only %s", path, ", ".join(other_names[:5])
        )
    return sorted(position_by_column, key=position_by_column.__getitem__), label_column


def _rescale_pixels(pixels: np.ndarray) -> np.ndarray:
    """Convert values in [0, 255] to uint8 if they are integers, and otherwise to [0, 1]."""
    if pixels.max() <= 1:
        return pixels
    integers = pixels.astype(np.uint8)
    return integers if (integers == pixels).all() else pixels / 255


def _parse_labels(path: Path, label_by_line: dict[int, str]) -> list[Any]:
    """Parse the labels as class names if most are not integers, and otherwise as integers."""
    text_lines = [
        line_number
        for line_number, label in label_by_line.items()
        if label and not _parse_number(label).is_integer()
    ]
    if len(text_lines) > len(label_by_line) / 2:
        return [label or None for label in label_by_line.values()]
    if text_lines:
        raise InputError(
            f"{path}, line {text_lines[0]}: {label_by_line[text_lines[0]]!r} is not a class number"
        )
    return [_parse_number(label) if label else None for label in label_by_line.values()]
