"""The figure of the label graph: one star for each dominant label."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from uapjax.analysis.labels import Edge
from uapjax.core.classes import get_short_class_name
from uapjax.research.reports.plots import COLOURS, COLUMN_WIDTH, use_style

_MAX_STAR_COUNT = 6
_MAX_SOURCE_COUNT = 10  # in one star


def _draw_star(axes: Axes, target_name: str, source_names: Sequence[str]) -> None:
    """Draw the target class in the centre, with arrows to it from a circle of source classes."""
    centre = axes.text(
        0,
        0,
        target_name,
        ha="center",
        va="center",
        color="white",
        weight="bold",
        bbox={"boxstyle": "round,pad=0.5", "facecolor": COLOURS[0], "linewidth": 0},
    )
    arrow = {"arrowstyle": "-|>", "color": "0.55", "patchB": centre.get_bbox_patch(), "shrinkB": 3}
    drawn_names = source_names[:_MAX_SOURCE_COUNT]
    for index, source_name in enumerate(drawn_names):
        angle = 2 * math.pi * index / len(drawn_names)
        axes.annotate(
            source_name,
            xy=(0, 0),
            xytext=(math.sin(angle), math.cos(angle)),
            ha="center",
            va="center",
            fontsize=7,
            arrowprops=arrow,
        )
    title = "1 class" if len(source_names) == 1 else f"{len(source_names)} classes"
    if len(drawn_names) < len(source_names):
        title += f", {len(drawn_names)} shown"
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.25, 1.2), title=title)
    axes.set_axis_off()


@use_style
def plot_label_graph(edges: Sequence[Edge], class_names: Sequence[str] | None) -> Figure:
    """Plot the largest stars. An arrow from i to j means that most images of class i become j."""

    def format_label(label: int) -> str:
        return textwrap.fill(get_short_class_name(class_names, label), 14, break_long_words=False)

    sources_by_target = defaultdict(list)
    for edge in sorted(edges, key=lambda edge: (-edge.share, -edge.images)):
        sources_by_target[edge.target].append(format_label(edge.source))
    stars = sorted(sources_by_target.items(), key=lambda star: -len(star[1]))[:_MAX_STAR_COUNT]
    column_count = 1 if len(stars) < 4 else 2
    row_count = max(1, math.ceil(len(stars) / column_count))
    figure = Figure((COLUMN_WIDTH * column_count, 2.1 * row_count), layout="constrained")
    if not stars:
        figure.text(0.5, 0.5, "no class mostly becomes another", ha="center")
    for index, (target, source_names) in enumerate(stars):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        _draw_star(axes, format_label(target), source_names)
    return figure
