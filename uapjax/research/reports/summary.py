"""The report of a sweep: its stored scores as mean ± standard deviation over seeds."""

from typing import Any

from uapjax.errors import check_choice
from uapjax.research.reports import plots, sweep_figures
from uapjax.research.reports.pivot import make_pivot_table
from uapjax.research.reports.results import Group, read_groups
from uapjax.research.reports.tables import Table, format_radius
from uapjax.store import outputs, storage

_RATE_TITLES = {
    "fooling_rate": "fooling rate",
    "random_fooling_rate": "random noise",
    "targeted_rate": "targeted rate",
    "clean_accuracy": "clean accuracy",
    "attacked_accuracy": "attacked accuracy",
}
# The measurements that are shown as a mean only, with their titles and number formats.
_MEAN_COLUMNS = {
    "cosine": ("cosine", ".3g"),
    "linf": ("linf", ".3g"),
    "l2": ("l2", ".3g"),
    "gradients": ("gradients spent", ".0f"),
}
_CSV_ONLY_RATES = ("top5_fooling_rate", "top5_targeted_rate", "top5_attacked_accuracy")


def _get_decimal_count(groups: list[Group]) -> int:
    """Return 2 if that gives each fooling rate's standard deviation two digits, otherwise 3."""
    rates = [group.summarize("fooling_rate") for group in groups]
    return 2 if all(rate and round(rate.sd or 0, 3) >= 0.1 for rate in rates) else 3


def _format_row(group: Group, percent: bool, decimal_count: int) -> dict[str, Any]:
    """Return the row of `group` for people to read, with rounded numbers."""
    row = {name.replace("_", " "): value for name, value in group.setting.items()}
    row["eps"] = format_radius(row["eps"])
    for name, title in _RATE_TITLES.items():
        rate = group.summarize(name)
        if rate and percent:
            row[f"{title} (%)"] = rate.format_mean_and_sd(100, 1)
        elif rate:
            row[title] = rate.format_mean_and_sd(1, decimal_count)
    for name, (title, number_format) in _MEAN_COLUMNS.items():
        statistics = group.summarize(name)
        if statistics:
            row[title] = format(statistics.mean, number_format)
    return row | {"n": len(group.scores)}


def _build_csv_row(group: Group) -> dict[str, Any]:
    """Return the row of `group` for programs to read, with unrounded numbers."""
    row = dict(group.setting)
    for name in (*_RATE_TITLES, *_MEAN_COLUMNS, *_CSV_ONLY_RATES):
        statistics = group.summarize(name)
        if statistics:
            row |= {f"{name}_mean": statistics.mean, f"{name}_sd": statistics.sd}
    return row | {"n": len(group.scores)}


def _compact_table(table: Table) -> Table:
    """Drop the file from each attack's name, and the gradient budget, where they add nothing."""
    rows = [dict(row) for row in table.rows]
    short_names = {row["attack"]: row["attack"].rpartition(":")[2] for row in rows}
    if len(set(short_names.values())) == len(short_names):
        rows = [row | {"attack": short_names[row["attack"]]} for row in rows]
    if all(str(row.get("gradients")) in ("None", row.get("gradients spent")) for row in rows):
        for row in rows:
            row.pop("gradients", None)
    return Table(rows)


def _list_records(groups: list[Group], value: str) -> list[dict[str, Any]]:
    """Return the settings, the seed and the measurement `value` of each score that has one."""
    names = [*_RATE_TITLES, *_CSV_ONLY_RATES, "rounded_fooling_rate", "cosine", "linf", "l2"]
    check_choice("value", value, [name for name in names if any(g.summarize(name) for g in groups)])
    return [
        {"evaluated_on": group.setting["model"], **group.setting}
        | {"seed": score.seed, value: score.measurements[value]}
        for group in groups
        for score in group.scores
        if score.measurements.get(value) is not None
    ]


def report(
    folder: storage.Location,
    out: storage.Location | None = None,
    *,
    percent: bool = False,
    rows: str | None = None,
    columns: str | None = None,
    value: str | None = None,
) -> Table:
    """Write the tables and figures of a sweep from its stored scores.

    The files are report.md, .csv, .tex, .png and .pdf, and report_history.png and .pdf for the
    histories of the runs. No perturbation is crafted or evaluated again.

    Args:
        folder: The output directory of the sweep.
        out: The directory to write to; by default `folder`.
        percent: Show the rates as percentages. The CSV file always has fractions.
        rows: With any of `rows`, `columns` and `value`, the table is pivoted as for a paper. This
            is the setting that varies down it; by default "attack".
        columns: The setting that varies across it; by default "evaluated_on".
        value: The measurement in its cells; by default "fooling_rate".

    Returns:
        The table, which unless pivoted has a row for each setting. Print it, or read its `rows`.

    Raises:
        InputError: If `folder` contains no results, or a file would replace one of the user's.

    Example:
        >>> print(report("out/radii", percent=True))  # doctest: +SKIP
    """
    groups = read_groups(folder)
    decimal_count = _get_decimal_count(groups)
    table = Table([_format_row(group, percent, decimal_count) for group in groups])
    latex_table = _compact_table(table)
    if rows or columns or value:
        pivot = rows or "attack", columns or "evaluated_on", value or "fooling_rate"
        table = latex_table = make_pivot_table(_list_records(groups, pivot[2]), *pivot, percent)
    files = {
        "report.md": table.to_markdown().encode(),
        "report.tex": latex_table.to_latex().encode(),
        "report.csv": Table([_build_csv_row(group) for group in groups]).to_csv().encode(),
        **plots.render_files(sweep_figures.plot_sweep_rates(groups), "report"),
    }
    history_figure = sweep_figures.plot_sweep_histories(groups)
    if history_figure:
        files |= plots.render_files(history_figure, "report_history")
    outputs.write_outputs(storage.Directory(out or folder), files)
    return table
