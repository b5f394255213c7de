"""Read a table that gives each image file a label: a CSV, or a list such as Caffe's val.txt."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from uapjax.data.image_files import IMAGE_SUFFIXES
from uapjax.data.image_names import ImageNameIndex
from uapjax.data.label_columns import (
    TableLayout,
    find_header_layout,
    infer_headerless_layout,
    is_annotation,
)
from uapjax.data.tables import DELIMITERS, Row, parse_rows
from uapjax.data.text import read_text
from uapjax.errors import InputError

_MAX_BYTES = 256 * 2**20
_SAMPLE_LINE_COUNT = 1000  # the delimiter and the layout are inferred from this many lines
_FILENAME_AND_LABEL = re.compile(
    rf"(.+(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})\"?)\s+(.+)", re.IGNORECASE
)
_BOX_LENGTH = 4  # the numbers of a bounding box


def read_label_table(path: Path, root: Path, relative_paths: Sequence[Path]) -> list[str | None]:
    """Return the label, or None, for each of `relative_paths`, the images below `root`.

    Rows that refer to other images are skipped.
    """
    if not path.exists():
        raise InputError(f"no such label table: {path}")
    images = ImageNameIndex(root, relative_paths)
    matched_entries = [
        (match, line_number, filename, label)
        for line_number, filename, label in _read_entries(path, images)
        if (match := images.find_match(filename))
    ]
    max_depth = max((match.matched_depth for match, *_ in matched_entries), default=0)
    labels: list[str | None] = [None] * len(relative_paths)
    for match, line_number, filename, label in matched_entries:
        if not match.is_complete and match.matched_depth < max_depth:
            continue  # other rows match `root` better, so this one refers to another directory
        if len(match.image_indices) > 1:
            raise InputError(
                f"{path}, line {line_number}: several images match {filename!r}; give its path"
            )
        (index,) = match.image_indices
        if labels[index] not in (None, label):
            raise InputError(
                f"{path}, line {line_number}: {filename!r} matches {root / relative_paths[index]}, "
                f"which already has the label {labels[index]!r}; keep only the rows for this "
                "directory"
            )
        labels[index] = label
    if not any(labels):
        raise InputError(
            f"{path} labels none of the images, such as {str(root / relative_paths[0])!r}"
        )
    return _resolve_thousands_separators(labels)


def _read_entries(path: Path, images: ImageNameIndex) -> Iterator[tuple[int, str, str]]:
    """Yield the line number, the filename and the label of each row that has a label."""
    lines = read_text(path, _MAX_BYTES).split("\n")
    delimiter, (first_data_line, file_column, label_column) = _infer_format(path, lines, images)
    for line_number, cells in _parse_table(path, lines, delimiter):
        has_label = len(cells) > max(file_column, label_column) and cells[label_column]
        if line_number >= first_data_line and has_label:
            yield line_number, cells[file_column], _normalize_integer(cells[label_column])


def _infer_format(path: Path, lines: list[str], images: ImageNameIndex) -> tuple[str, TableLayout]:
    """Return the delimiter and the layout. Delimiters that isolate more filenames are preferred."""
    samples = {
        delimiter: list(_parse_table(path, lines[:_SAMPLE_LINE_COUNT], delimiter))
        for delimiter in DELIMITERS + " "
    }

    def count_matching_rows(delimiter: str, min_cell_count: int = 2) -> int:
        return sum(
            len(row.cells) >= min_cell_count and any(map(images.find_match, row.cells))
            for row in samples[delimiter]
        )

    for delimiter in sorted(samples, key=count_matching_rows, reverse=True):
        rows = samples[delimiter]
        layout = find_header_layout(path, rows, images) or infer_headerless_layout(rows, images)
        if layout is not None:
            return delimiter, layout
        if count_matching_rows(delimiter, min_cell_count=3):
            break  # the delimiter is correct, but the label column is ambiguous
    raise InputError(f"{path} needs a header with the columns 'filename' and 'label'")


def _parse_table(path: Path, lines: Sequence[str], delimiter: str) -> Iterator[Row]:
    return _parse_list(lines) if delimiter == " " else parse_rows(path, lines, delimiter)


def _parse_list(lines: Sequence[str]) -> Iterator[Row]:
    """Parse lines of the form "FILENAME LABEL", where both parts may contain spaces."""
    for line_number, line in enumerate(map(str.strip, lines), 1):
        # The length limit bounds the backtracking of the regular expression.
        match = _FILENAME_AND_LABEL.fullmatch(line) if len(line) < 4096 else None
        tokens = line.split()
        if match:
            cells = [match[1], _remove_trailing_numbers(match[2])]
        elif len(tokens) >= 2 + _BOX_LENGTH and all(map(is_annotation, tokens[2:])):
            cells = tokens[:2]
        else:
            cells = line.rsplit(maxsplit=1)
        if cells and "\t" not in cells[0]:
            yield Row(line_number, [cell.strip('"') for cell in cells])


def _remove_trailing_numbers(text: str) -> str:
    """Return the label in `text`, without a bounding box or other numbers that follow it."""
    tokens = text.split()
    if all(map(is_annotation, tokens)) and _normalize_integer(text) == text:  # not "1 000"
        return tokens[0]
    has_box = len(tokens) > _BOX_LENGTH and all(map(is_annotation, tokens[-_BOX_LENGTH:]))
    return " ".join(tokens[:-_BOX_LENGTH]) if has_box else text


def _normalize_integer(cell: str) -> str:
    """Undo a spreadsheet's formatting of an integer, as in 3.00, 3e+02 or 1 000."""
    if re.fullmatch(r"\d{1,3}\s\d{3}", cell):
        return "".join(cell.split())
    if re.fullmatch(r"-?\d+([.,]\d+)?[eE][-+]\d\d?|-?\d+[.,](00?|0{4,})", cell):
        number = float(cell.replace(",", "."))
        return str(int(number)) if number.is_integer() else cell
    return cell


def _resolve_thousands_separators(labels: list[str | None]) -> list[str | None]:
    """Interpret labels such as 1,000 and 1.000 from the other labels of the table.

    Among plain integers they mean 1000. If every label ends in three zero decimals, they mean 1.
    """
    distinct_labels = {label for label in labels if label}
    ambiguous = {label for label in distinct_labels if re.fullmatch(r"\d{1,3}[.,]\d{3}", label)}
    others = distinct_labels - ambiguous
    if others and all(map(str.isdecimal, others)):
        replacements = {label: re.sub("[.,]", "", label) for label in ambiguous}
    elif not others and len(ambiguous) > 1 and all(label.endswith("000") for label in ambiguous):
        replacements = {label: label[: -len(".000")] for label in ambiguous}
    else:
        return labels
    return [label and replacements.get(label, label) for label in labels]
