"""LaTeX tables that fit the page of a standard article, and need no package but booktabs."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Sequence

Grid = Sequence[Sequence[str]]  # rows of cells; the first row is the header
WrappedGrid = list[list[list[str]]]  # rows of cells, each cell as a list of lines

BOLD_PREFIX = "\x01"  # marks a bold cell; a table removes control characters from its own text
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",  # after a line break, [ and * would be parsed as its arguments
        "*": "{*}",
        "±": r"$\pm$",
    }
)
# A Cyrillic word, or any other character that pdfLaTeX cannot typeset by default.
_UNSUPPORTED_TEXT = re.compile(r"([\u0410-\u044f]+|[^ -~±ßà-ïñ-öù-ýÀ-ÏÑ-ÖÙ-Ý])")
# \uapjaxtext{code point}{text}{transliteration} typesets the text if the document's font has the
# code point, and otherwise the transliteration.
_TEXT_MACRO = (
    r"\providecommand{\uapjaxtext}[3]{\ifnum0\ifdefined\Umathchar\iffontchar\font#1 1\fi\else"
    r"\ifcsname\csname f@encoding\endcsname\string\cyra\endcsname\ifnum#1>1039 \ifnum#1<1104 "
    r"1\fi\fi\fi\fi>0 #2\else#3\fi}%"
)
# Upper bounds in ems for Computer Modern. Other ASCII characters are 0.53 ems wide.
_CHARACTER_WIDTHS = (
    dict.fromkeys("ijlf.,:;' -", 0.34)
    | dict.fromkeys("rst()", 0.42)
    | dict.fromkeys("ABCDEFGHIJKLNOPQRSTUVXYZmw%&#+=@<>", 0.84)
    | {"M": 1.03, "W": 1.03, "±": 0.8}
)
# The size command, its em in points, and the padding on each side of a column in points.
_FONT_SIZES = (
    ("", 10, 6),
    (r"\footnotesize", 8.5, 3),
    (r"\scriptsize", 7.6, 2),
    (r"\tiny", 6.6, 2),
)
_PAGE_WIDTH = 345  # points
_ROW_NUMBER_WIDTH = 25  # points
_MAX_HEADER_LENGTH = 8  # characters in a line of a wrapped header
_MAX_CELL_LENGTH = 28  # characters in a line of a wrapped cell
_MAX_LINES_PER_PAGE = 40


def _escape_text(text: str) -> str:
    def add_transliteration(match: re.Match[str]) -> str:
        from anyascii import anyascii  # only non-ASCII text needs it

        transliteration = (anyascii(match[0]) or "?").translate(_ESCAPES)
        return rf"\uapjaxtext{{{ord(match[0][0])}}}{{{match[0]}}}{{{transliteration}}}"

    if text.startswith(BOLD_PREFIX):
        return rf"\textbf{{{_escape_text(text.removeprefix(BOLD_PREFIX))}}}"
    return _UNSUPPORTED_TEXT.sub(add_transliteration, text.translate(_ESCAPES))


def _get_character_width(character: str) -> float:
    """Return an upper bound of the width in ems. Symbols and CJK may be transliterated."""
    if character.isascii() or character in _CHARACTER_WIDTHS:
        return _CHARACTER_WIDTHS.get(character, 0.53)
    return 1.1 if ord(character) < 0x2000 else 3


def _estimate_column_widths(cells: WrappedGrid, em: float, padding: float) -> list[float]:
    """Return an upper bound of each column's width in points."""
    ems = (
        max(sum(map(_get_character_width, line)) for cell in column for line in cell)
        for column in zip(*cells, strict=True)
    )
    return [2 * padding + em * column_ems for column_ems in ems]


def _wrap_cell(cell: str, line_length: int) -> list[str]:
    cell = re.sub(r"(?<=\d) ± (?=\d)", "±", cell)
    return textwrap.wrap(cell, line_length, break_long_words=len(cell) > _MAX_CELL_LENGTH) or [""]


def _wrap_cells(grid: Grid) -> WrappedGrid:
    # A model's name may break before its number, as in "ResNet- 20".
    titles = [re.sub(r"^(\w{6,}-)(?=\d)", r"\1 ", cell) for cell in grid[0]]
    header = [_wrap_cell(title, _MAX_HEADER_LENGTH) for title in titles]
    return [header, *([_wrap_cell(cell, _MAX_CELL_LENGTH) for cell in row] for row in grid[1:])]


def _extract_constant_columns(grid: Grid) -> tuple[Grid, str]:
    """Return `grid` without the columns that are equal in every row, and a note that lists them."""
    columns = list(zip(*grid, strict=True))
    constant_columns = [column for column in columns if len(set(column[1:])) == 1]
    if len(grid) < 3 or len(constant_columns) in (0, len(columns)):
        return grid, ""
    varying_columns = [column for column in columns if column not in constant_columns]
    constants = ", ".join(f"{column[0]} {column[1]}" for column in constant_columns)
    return list(zip(*varying_columns, strict=True)), f"In every row: {constants}."


def _split_columns(
    cells: WrappedGrid, widths: list[float], label_count: int
) -> Iterator[WrappedGrid]:
    """Split a table that is wider than the page. Each part repeats the labels, or numbers rows."""
    labels = [row[:label_count] or [[str(index or "#")]] for index, row in enumerate(cells)]
    free_width = _PAGE_WIDTH - (sum(widths[:label_count]) or _ROW_NUMBER_WIDTH)
    start = label_count
    for end in range(start + 1, len(widths) + 1):
        if end == len(widths) or sum(widths[start : end + 1]) > free_width:
            yield [[*label, *row[start:end]] for label, row in zip(labels, cells, strict=True)]
            start = end


def _format_row(row: list[list[str]]) -> list[str]:
    """Return a line of LaTeX for each line of the row's tallest cell."""
    lines = itertools.zip_longest(*row, fillvalue="")
    return [" & ".join(map(_escape_text, line)) + r" \\" for line in lines]


def _format_tabulars(cells: WrappedGrid) -> Iterator[str]:
    """Yield a `tabular` environment, with the header, for each page of rows."""
    header = _format_row(cells[0])
    pages: list[list[str]] = [[]]
    for lines in map(_format_row, cells[1:]):
        if len(header) + len(pages[-1]) + len(lines) > _MAX_LINES_PER_PAGE:
            pages.append([])
        pages[-1] += lines
    begin = rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}"
    for body in pages:
        yield "\n".join(
            [begin, r"\toprule", *header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
        )


def format_latex_table(grid: Grid, footnote: str = "", label_count: int = 0) -> str:
    """Return `grid` as LaTeX, in the largest font size at which it fits the page.

    Below the normal size, cells are wrapped and constant columns move to a note. A table that is
    too wide at the smallest size is split by columns.

    Args:
        grid: the header and the rows.
        footnote: a line below the table.
        label_count: for the table of a paper, the number of columns that label the rows. Such a
            table keeps all its columns, and is split and not set in the smallest size.
    """
    cells = [[[cell] for cell in row] for row in grid]
    note = ""
    for size_command, em, padding in _FONT_SIZES[:-1] if label_count else _FONT_SIZES:
        if size_command:
            varying_grid, note = (grid, "") if label_count else _extract_constant_columns(grid)
            cells = _wrap_cells(varying_grid)
        widths = _estimate_column_widths(cells, em, padding)
        if sum(widths) <= _PAGE_WIDTH:
            break
    parts = [cells] if sum(widths) <= _PAGE_WIDTH else _split_columns(cells, widths, label_count)
    tabulars = (tabular for part in parts for tabular in _format_tabulars(part))
    latex = "\n\\par\\medskip\\noindent\n".join(tabulars)
    note = f"{footnote} {note}".strip()
    if note:
        # A space in a long word lets LaTeX break it.
        note = " ".join(textwrap.wrap(note, 50, break_on_hyphens=False))
        latex += f"\n\\par\\smallskip\\noindent{{\\raggedright {_escape_text(note)}\\par}}"
    if size_command:
        latex = f"{{{size_command}\\setlength{{\\tabcolsep}}{{{padding}pt}}\\noindent\n{latex}}}"
    return f"{_TEXT_MACRO}\n{latex}\n" if r"\uapjaxtext" in latex else f"{latex}\n"
