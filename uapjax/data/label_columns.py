"""Infer which columns of a label table contain the filenames and the labels."""

import re
from pathlib import Path
from typing import NamedTuple

from uapjax.data.image_files import IMAGE_SUFFIXES
from uapjax.data.image_names import ImageNameIndex
from uapjax.data.tables import Row, check_unique_columns, find_label_column, normalize_header
from uapjax.errors import InputError

# Normalised column names, in order of preference.
_FILE_COLUMN_NAMES = [
    *["filename", "file", "filepath", "path", "imagename", "imagepath", "image", "imageid", "img"],
    *["id", "name"],
]


class TableLayout(NamedTuple):
    first_data_line: int
    file_column: int
    label_column: int


def _is_image_filename(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES) and "://" not in cell


def is_annotation(cell: str) -> bool:
    """Return whether `cell` consists of numbers and WordNet ids, as a bounding box does."""
    tokens = re.split(r"[\s,]+", cell)
    return all(re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?|n\d{8}", token) for token in tokens)


def find_header_layout(path: Path, rows: list[Row], images: ImageNameIndex) -> TableLayout | None:
    """Search the rows before the first filename for a header. Return None if there is none."""
    for row_index, row in enumerate(rows):
        if any(map(_is_image_filename, row.cells)):
            return None
        file_column_names = set(normalize_header(row)) & set(_FILE_COLUMN_NAMES)
        next_cells = rows[row_index + 1].cells if row_index + 1 < len(rows) else []
        precedes_filename = any(map(_is_image_filename, next_cells[: len(row.cells)]))
        if len(row.cells) < 2 or not (file_column_names or precedes_filename):
            continue
        label_column = find_label_column(path, row)
        if label_column is not None:
            file_column = _select_file_column(
                path, row, rows[row_index + 1 :], label_column, images
            )
            if file_column != label_column:
                return TableLayout(row.line_number + 1, file_column, label_column)
        elif len(file_column_names) > 1 and "name" not in file_column_names:
            raise InputError(f"{path}, line {row.line_number}: the header has no column 'label'")
    return None


def _select_file_column(
    path: Path, header: Row, rows: list[Row], label_column: int, images: ImageNameIndex
) -> int:
    """Return the first candidate column that matches an image, or else the first candidate.

    The candidates are, in order: non-numeric columns with a name in `_FILE_COLUMN_NAMES`, columns
    that contain filenames, and numeric columns with such a name. A numeric "id" column may be only
    a row number, so it comes last, and is excluded if any column contains filenames.
    """
    names = normalize_header(header)
    columns = [[row.cells[i] for row in rows if i < len(row.cells)] for i in range(len(names))]
    named_indices = [names.index(name) for name in _FILE_COLUMN_NAMES if name in names]
    numeric_indices = [
        i for i in named_indices if all(map(str.isdecimal, filter(None, columns[i])))
    ]
    id_indices = [i for i in numeric_indices if names[i] == "id"]
    filename_indices = [i for i, cells in enumerate(columns) if any(map(_is_image_filename, cells))]
    candidate_indices = [
        *(i for i in named_indices if i not in numeric_indices),
        *filename_indices,
        *(i for i in numeric_indices if i not in id_indices),
        *([] if filename_indices else id_indices),
    ]
    matching_indices = (i for i in candidate_indices if any(map(images.find_match, columns[i])))
    file_column = next(matching_indices, candidate_indices[0])
    if names[file_column] in _FILE_COLUMN_NAMES:
        check_unique_columns(path, header, [names[file_column]])
    if file_column in id_indices:
        for index, cells in enumerate(columns):
            is_image_key = len(set(cells)) == len(cells) > 1 and all(map(images.find_match, cells))
            if is_image_key and index != label_column and cells != columns[file_column]:
                raise InputError(
                    f"{path}, line {header.line_number}: both {header.cells[file_column]!r} and "
                    f"{header.cells[index]!r} match the images; rename the correct one 'filename'"
                )
    return file_column


def infer_headerless_layout(rows: list[Row], images: ImageNameIndex) -> TableLayout | None:
    """Infer the layout from the first row that has a filename and another cell.

    The label is the only other cell; or the first with a WordNet id; or the cell after the
    filename, if only numbers follow it, such as a bounding box. Otherwise, return None.
    """
    for line_number, cells in rows:
        filled_columns = [i for i, cell in enumerate(cells) if cell]
        file_columns = [i for i in filled_columns if _is_image_filename(cells[i])]
        file_columns = file_columns or [i for i in filled_columns if images.find_match(cells[i])]
        if file_columns and len(filled_columns) > 1:
            other_columns = [i for i in filled_columns if i != file_columns[0]]
            wordnet_columns = [i for i in other_columns if re.fullmatch(r"n\d{8}", cells[i])]
            label_column, *alternatives = wordnet_columns or other_columns
            follows_filename = label_column > file_columns[0] and not any(
                any(row.cells[file_columns[0] + 1 : label_column]) for row in rows
            )
            precedes_numbers = all(is_annotation(cells[i]) for i in alternatives)
            if alternatives and not (follows_filename and precedes_numbers):
                return None
            return TableLayout(line_number, file_columns[0], label_column)
    return None
