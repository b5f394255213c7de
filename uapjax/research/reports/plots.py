"""Charts in a shared style, and their rendering to PNG and PDF."""

import io
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter

from uapjax.core.metrics import SummaryStatistics

F = TypeVar("F", bound=Callable[..., Any])
Curves = dict[str, dict[float, SummaryStatistics]]  # legend label -> x -> rate

# The Okabe-Ito palette, for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
COLUMN_WIDTH = 3.3  # inches; the width of a paper's column, and of one panel
_MARKERS = "osD^vP*X"

# A decorator. It also turns off math parsing, so that a `$` in a user's text is drawn literally.
use_style: Callable[[F], F] = matplotlib.rc_context(
    {
        "text.parse_math": False,
        "text.usetex": False,
        "font.size": 8,
        "axes.titlesize": 8,
        "legend.columnspacing": 1,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,
    }
)


@use_style
def render_figure(figure: Figure, file_format: str, dpi: int = 200) -> bytes:
    """Render `figure` in the `file_format` "png" or "pdf". Equal figures give equal bytes."""
    file = io.BytesIO()
    metadata = {"CreationDate": None} if file_format == "pdf" else None
    figure.savefig(file, format=file_format, dpi=dpi, metadata=metadata)
    return file.getvalue()


def render_files(figure: Figure, stem: str) -> dict[str, bytes]:
    """Return the contents of the files `stem`.png and `stem`.pdf, by file name."""
    return {f"{stem}.{suffix}": render_figure(figure, suffix) for suffix in ("png", "pdf")}


def _convert_to_percent(rates: Iterable[SummaryStatistics]) -> np.ndarray:
    """Return the (2, N) means and standard deviations of N rates, in percent."""
    return 100 * np.array([(rate.mean, rate.sd or 0) for rate in rates]).T


def _configure_x_axis(axes: Axes, x_values: Sequence[float]) -> None:
    """Use a log scale if `x_values` span a wide range, and integer ticks if they are integers."""
    is_logarithmic = min(x_values) > 0 and max(x_values) / min(x_values) >= 16
    if is_logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if all(float(x).is_integer() for x in x_values):
        if len(x_values) <= 6:
            axes.set_xticks(x_values)
        elif not is_logarithmic:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")


@use_style
def plot_curves(
    panels: dict[str, Curves],
    x_label: str | Sequence[str],
    y_label: str = "held-out fooling rate (%)",
) -> Figure:
    """Plot rates against a setting, with a band of one standard deviation.

    Args:
        panels: Panel title -> legend label -> x -> rate.
        x_label: The label of the x axes, or one label for each panel.
        y_label: The label of the y axes.
    """
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    column_count = min(len(panels), max(3, math.isqrt(len(panels))))
    row_count = math.ceil(len(panels) / column_count)
    legend_column_count = 1 if max(map(len, labels)) > 22 * column_count else column_count + 1
    height = 2.2 * row_count + 0.17 * math.ceil(len(labels) / legend_column_count)
    figure = Figure((COLUMN_WIDTH * column_count, height), layout="constrained")
    handles = {}
    for panel_index, (title, lines) in enumerate(panels.items()):
        axes = figure.add_subplot(row_count, column_count, panel_index + 1)
        for label, points in lines.items():
            x_values = sorted(points)
            mean, sd = _convert_to_percent(points[x] for x in x_values)
            colour = COLOURS[labels.index(label) % len(COLOURS)]
            marker = _MARKERS[labels.index(label) % len(_MARKERS)]
            (handles[label],) = axes.plot(
                x_values, mean, color=colour, marker=marker, markersize=3.5, lw=1.2, clip_on=False
            )
            axes.fill_between(x_values, mean - sd, mean + sd, color=colour, alpha=0.15, linewidth=0)
        _configure_x_axis(axes, sorted({x for points in lines.values() for x in points}))
        axes.set(
            title=title,
            xlabel=x_label if isinstance(x_label, str) else x_label[panel_index],
            ylabel=y_label if panel_index % column_count == 0 else "",
            ylim=(0, 100),
        )
        axes.grid(alpha=0.25)
    figure.legend(
        [handles[label] for label in labels],
        labels,
        loc="outside lower center",
        ncols=legend_column_count,
    )
    return figure


@use_style
def plot_histories(rows: Mapping[str, Mapping[str, Mapping[str, Any]]]) -> Figure:
    """Plot a row of at most six panels for each title.

    Args:
        rows: Row title -> quantity -> legend label -> (steps, values).
    """
    column_count = min(max(map(len, rows.values())), 6)
    figure = Figure((2.2 + 3 * column_count, 2.5 * len(rows)), layout="constrained")
    subfigures = figure.subfigures(len(rows), squeeze=False).ravel()
    for subfigure, (title, panels) in zip(subfigures, rows.items(), strict=True):
        subfigure.suptitle(title, fontsize=9, weight="bold")
        for panel_index, (quantity, lines) in enumerate(list(panels.items())[:column_count]):
            axes = subfigure.add_subplot(1, column_count, panel_index + 1)
            for (steps, values), colour in zip(lines.values(), COLOURS, strict=False):
                axes.plot(steps, values, color=colour)
            axes.set(xlabel="step", ylabel=quantity)
            axes.grid(alpha=0.25)
        labels = [textwrap.fill(label, 30) for label in lines]
        axes.legend(axes.get_lines(), labels, loc="upper left", bbox_to_anchor=(1, 1), fontsize=8)
    return figure


@use_style
def plot_bars(rates: Mapping[str, Any], x_label: str = "held-out fooling rate (%)") -> Figure:
    """Plot horizontal bars, with error bars of one standard deviation.

    Args:
        rates: Name -> rate for single bars, or name -> series -> rate for groups of bars.
        x_label: The label of the x axis.
    """
    groups = [group if isinstance(group, dict) else {"": group} for group in rates.values()]
    series_names = list(dict.fromkeys(series for group in groups for series in group))
    tick_labels = [textwrap.fill(name, 24) for name in rates]
    line_count = max(len(series_names) + 0.6, *(label.count("\n") + 1.2 for label in tick_labels))
    height = 0.55 + 0.13 * line_count * len(groups) + 0.17 * (len(series_names) // 2)
    figure = Figure((COLUMN_WIDTH, height), layout="constrained")
    axes = figure.add_subplot()
    bar_spacing = 0.8 / len(series_names)
    max_rate = 0.0
    for series_index, series in enumerate(series_names):
        group_indices = np.flatnonzero([series in group for group in groups])
        mean, sd = _convert_to_percent(groups[index][series] for index in group_indices)
        clipped_errors = np.minimum(sd, [mean, 100 - mean])  # a rate stays within [0, 100]
        bars = axes.barh(
            group_indices - 0.4 + (series_index + 0.5) * bar_spacing,
            mean,
            height=0.9 * bar_spacing,
            color=COLOURS[series_index % len(COLOURS)],
            label=series,
            xerr=clipped_errors if sd.any() else None,
            error_kw={"lw": 0.8},
        )
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7, annotation_clip=False)
        max_rate = max(max_rate, (mean + sd).max())
    axes.set_yticks(range(len(groups)), tick_labels)
    axes.set(
        xlim=(0, min(100, 1.25 * max_rate + 1)), xlabel=x_label, ylim=(len(groups) - 0.5, -0.5)
    )
    if series_names != [""]:
        figure.legend(loc="outside lower center", ncols=2)
    return figure


@use_style
def plot_matrix(
    values: np.ndarray,
    names: Sequence[str],
    *,
    title: str,
    x_label: str,
    y_label: str,
    percent: bool = True,
    standard_deviations: np.ndarray | None = None,
) -> Figure:
    """Plot a square matrix as a heat map, with the value written in each cell.

    Args:
        values: The (N, N) values, in [0, 1].
        names: The N names of the rows, which are also those of the columns.
        title: The title.
        x_label: What the columns are.
        y_label: What the rows are.
        percent: Write the values as percentages.
        standard_deviations: The (N, N) standard deviations to write below the values.
    """
    size = (max(COLUMN_WIDTH, 1 + 0.23 * len(names)), 1.1 + 0.3 * len(names))
    figure = Figure(size, layout="constrained")
    axes = figure.add_subplot()
    axes.pcolormesh(values, cmap="Blues", vmin=0, vmax=1)

    def format_value(value: Any) -> str:
        return f"{100 * value:.0f}" if percent else f"{value:.2f}"

    for (row, column), value in np.ndenumerate(values):
        text = format_value(value)
        if standard_deviations is not None:
            text += f"\n±{format_value(standard_deviations[row, column])}"
        colour = "white" if value > 0.6 else "black"
        axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, fontsize=7)
    ticks = np.arange(len(names)) + 0.5
    if max(map(len, names)) * len(names) > 30:
        axes.set_xticks(ticks, names, rotation=40, ha="right", rotation_mode="anchor")
    else:
        axes.set_xticks(ticks, names)
    axes.set_yticks(ticks, names)
    axes.set(title=title, xlabel=x_label, ylabel=y_label, ylim=(len(names), 0))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)
    return figure


@use_style
def plot_spectra(spectra: dict[str, np.ndarray], title: str) -> Figure:
    """Plot singular values against their index. The keys of `spectra` are the legend labels."""
    figure = Figure((COLUMN_WIDTH, 2.3), layout="constrained")
    axes = figure.add_subplot()
    for colour, (label, values) in zip(COLOURS, spectra.items(), strict=False):
        axes.plot(np.arange(1, len(values) + 1), values, color=colour, label=label)
    axes.set(title=title, xlabel="index", ylabel="singular value", ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.legend()
    return figure
