"""The table of a paper: one setting down the rows, another across the columns."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from uapjax.core.metrics import SummaryStatistics, compute_statistics
from uapjax.errors import InputError, check_choice
from uapjax.research.reports.display_names import get_display_names
from uapjax.research.reports.results import Setting, varies_within
from uapjax.research.reports.tables import Table

_TASK_COLUMNS = ("model", "norm", "eps")  # rows that differ in these are never compared
_TITLES = {"model": "crafted on"}
_TRANSFER_TITLE = "mean transfer"
# For measurements other than rates: the factor, and the number of decimal places.
_SIZE_FORMATS = {"linf": (1, 3), "l2": (1, 2), "cosine": (1, 3)}


class _Entry(NamedTuple):
    """One cell of the table."""

    values: dict[int, float]  # by seed
    is_white_box: bool = False

    @property
    def statistics(self) -> SummaryStatistics:
        return compute_statistics(list(self.values.values()))


type _Rows = dict[tuple[Any, ...], dict[Any, _Entry]]  # by the row's labels, and then by column


def _is_white_box(setting: Setting) -> bool:
    """Return whether the scored model is the attacked one, or a member of that ensemble."""
    return f"+{setting.get('evaluated_on')}+" in f"+{setting.get('model')}+".replace(" + ", "+")


def _select_label_columns(settings: list[Setting], rows: str, columns: str) -> list[str]:
    """Return `rows`, after any other columns that are needed to give each cell one setting."""
    labels: list[str] = []
    for name in dict.fromkeys([*_TASK_COLUMNS, *(name for row in settings for name in row)]):
        fixed_columns = [*labels, columns, *([] if name in _TASK_COLUMNS else [rows])]
        if name != rows and varies_within(settings, name, fixed_columns):
            labels.append(name)
    return [*labels, rows]


def _add_transfer_means(block: _Rows) -> None:
    """Add to each row that has all the block's columns its mean over the transfers, by seed."""
    column_count = len({column for entries in block.values() for column in entries})
    for entries in block.values():
        transfers = [entry.values for entry in entries.values() if not entry.is_white_box]
        seeds = set.intersection(*map(set, transfers)) if transfers else set()
        if seeds and len(entries) == column_count:
            means = {seed: fmean(values[seed] for values in transfers) for seed in seeds}
            entries[_TRANSFER_TITLE,] = _Entry(means)


def _group_entries(
    records: Sequence[Mapping[str, Any]], labels: list[str], columns: str, value: str
) -> list[_Rows]:
    """Return the blocks of rows that are compared with each other."""
    shared_labels = [name for name in labels[:-1] if all(name in record for record in records)]
    blocks: dict[tuple[Any, ...], _Rows] = defaultdict(dict)
    for record in records:
        block = blocks[tuple(map(record.get, shared_labels))]
        entries = block.setdefault(tuple(map(record.get, labels)), {})
        entry = entries.setdefault(record.get(columns), _Entry({}, _is_white_box(dict(record))))
        entry.values[record["seed"]] = record[value]
    return list(blocks.values())


def make_pivot_table(
    records: Sequence[Mapping[str, Any]],
    rows: str = "attack",
    columns: str = "evaluated_on",
    value: str = "fooling_rate",
    percent: bool = False,
) -> Table:
    """Return the mean ± standard deviation over seeds, with the best of each column in bold.

    Args:
        records: one for each score, with its "seed", its measurement `value`, and its settings.
        rows: the setting that varies down the table. Any other that varies gets a label too.
        columns: the setting that varies across it.
        value: the name of the measurement. For an accuracy, a cosine or a norm, lower is better.
        percent: show a rate as a percentage.

    Returns:
        The table. With transfers, white-box cells are marked, and a last column has their mean.
    """
    records = [{k: v for k, v in record.items() if v is not None} for record in records]
    settings = [{k: v for k, v in row.items() if k not in ("seed", value)} for row in records]
    for flag, name in (("setting for rows", rows), ("setting for columns", columns)):
        check_choice(flag, name, dict.fromkeys(name for setting in settings for name in setting))
    if rows == columns:
        raise InputError(f"rows and columns must be different settings, but both are {rows!r}")
    labels = _select_label_columns(settings, rows, columns)
    names = {
        name: get_display_names(name, (setting.get(name) for setting in settings))
        for name in (*labels, columns)
    }
    titles = {
        column: names[columns][column] or "default" for column in _list_values(settings, columns)
    }
    has_transfer = not all(map(_is_white_box, settings))
    blocks = _group_entries(records, labels, columns, value)
    if has_transfer and columns == "evaluated_on":
        titles[_TRANSFER_TITLE,] = _TRANSFER_TITLE
        for block in blocks:
            _add_transfer_means(block)

    factor, digits = _SIZE_FORMATS.get(value, (100, 1) if percent else (1, 3))
    select_best = min if value in _SIZE_FORMATS or "accuracy" in value else max
    table_rows: list[dict[str, str]] = []
    bold_cells = set()
    for block in blocks:
        for label_values, entries in block.items():
            row = {
                _TITLES.get(name, name.replace("_", " ")): names[name][label]
                for name, label in zip(labels, label_values, strict=True)
            }
            for column, title in titles.items():
                row[title] = "-"
                if entry := entries.get(column):
                    mark = "*" if has_transfer and entry.is_white_box else ""
                    row[title] = entry.statistics.format_mean_and_sd(factor, digits) + mark
                    means = [
                        other[column].statistics.mean for other in block.values() if column in other
                    ]
                    if len(means) > 1 and entry.statistics.mean == select_best(means):
                        bold_cells.add((len(table_rows), title))
            table_rows.append(row)
    unit = " (%)" if factor == 100 else ""
    has_seeds = len({record["seed"] for record in records}) > 1
    note = value.replace("_", " ").capitalize() + unit
    note += ", mean ± standard deviation over seeds." if has_seeds else "."
    note += " * marks a white-box attack." if has_transfer else ""
    return Table(table_rows, bold_cells, note, len(labels))


def _list_values(settings: list[Setting], column: str) -> list[Any]:
    return list(dict.fromkeys(setting.get(column) for setting in settings))
