"""A table that renders as terminal text, Markdown, CSV or LaTeX."""

import csv
import html
import io
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from uapjax.research.reports.latex import BOLD_PREFIX, format_latex_table

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"([\\`*_\[\]<>|&$~])")
_FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[=+\-@]")


def format_radius(radius: float) -> str:
    """Format `radius` as a multiple of 1/255 if it is one and has no short decimal form.

    >>> format_radius(10 / 255), format_radius(0.2)
    ('10/255', '0.2')
    """
    if round(radius, 6) != radius and abs(radius * 255 - round(radius * 255)) < 1e-6:
        return f"{radius * 255:.0f}/255"
    return f"{radius:g}"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else _CONTROL_CHARACTER.sub(" ", str(value))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\1", text)


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_PREFIX.match(value) else value


class Table:
    """Rows that map column names to values. A row may omit columns.

    Args:
        rows: the rows.
        bold_cells: (row index, column name) pairs, for Markdown, HTML and LaTeX.
        note: a line below the table.
        label_count: the number of columns that LaTeX repeats if it splits a wide table.
    """

    def __init__(
        self,
        rows: Sequence[Mapping[str, Any]],
        bold_cells: Collection[tuple[int, str]] = (),
        note: str = "",
        label_count: int = 0,
    ) -> None:
        self.rows = list(rows)
        self.bold_cells = bold_cells
        self.note = note
        self.label_count = label_count
        self.columns: list[str] = []
        for names in dict.fromkeys(tuple(row) for row in rows):
            # A new column is inserted after the column that precedes it in its row.
            for previous_name, name in zip((None, *names), names, strict=False):
                if name not in self.columns:
                    index = self.columns.index(previous_name) + 1 if previous_name else 0
                    self.columns.insert(index, name)

    def _get_values(self) -> list[list[Any]]:
        """Return the header and then the rows, with None for an omitted column."""
        return [self.columns, *([row.get(name) for name in self.columns] for row in self.rows)]

    def _format_cells(
        self, escape: Callable[[str], str] = str, bold_template: str = "{}"
    ) -> list[list[str]]:
        cells = [[escape(_format_cell(value)) for value in row] for row in self._get_values()]
        for row_index, name in self.bold_cells:
            row = cells[row_index + 1]
            row[self.columns.index(name)] = bold_template.format(row[self.columns.index(name)])
        return cells

    def __repr__(self) -> str:
        from tabulate import tabulate  # only printing needs it

        text = tabulate(self._format_cells(), headers="firstrow", disable_numparse=True)
        return f"{text}\n\n{self.note}" if self.note else text

    def _repr_html_(self) -> str:
        from tabulate import tabulate

        cells = self._format_cells(html.escape, "<b>{}</b>")
        text = tabulate(cells, "firstrow", "unsafehtml", disable_numparse=True)
        return f"{text}<p>{html.escape(self.note)}</p>"

    def to_markdown(self) -> str:
        """Return the table as Markdown."""
        # `tabulate` neither escapes Markdown nor writes it without padding.
        rows = self._format_cells(_escape_markdown, "**{}**")
        rows.insert(1, ["---"] * len(self.columns))
        text = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        return f"{text}\n{_escape_markdown(self.note)}\n" if self.note else text

    def to_latex(self) -> str:
        """Return the table as LaTeX, for the booktabs package."""
        return format_latex_table(
            self._format_cells(str, BOLD_PREFIX + "{}"), self.note, self.label_count
        )

    def to_csv(self) -> str:
        """Return the table as CSV, with unrounded numbers."""
        file = io.StringIO()
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows(map(_escape_formula, row) for row in self._get_values())
        return file.getvalue()
