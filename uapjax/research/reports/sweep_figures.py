"""The two figures of a sweep: its fooling rates, and the histories of its runs."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from uapjax.research.reports import plots
from uapjax.research.reports.results import (
    REQUIRED_COLUMNS,
    Group,
    Setting,
    count_combinations,
    varies_within,
)
from uapjax.research.reports.tables import format_radius
from uapjax.store.formats import load_perturbation
from uapjax.store.perturbation import FILE_NAME

# What the column `eps` measures, for the values of the column `norm` where it is not a radius.
_EPS_LABELS = {"patch": "side of the patch (pixels)"}
# Limits for the figure of histories.
_MAX_LINE_COUNT = 7
_MAX_SEED_COUNT = 10
_MAX_POINT_COUNT = 50


def _get_varying_columns(groups: Sequence[Group]) -> list[str]:
    """Return the columns that vary, without the optional ones that the attack determines."""
    settings = [group.setting for group in groups]
    return [
        name
        for name in settings[0]
        if (name in REQUIRED_COLUMNS and varies_within(settings, name))
        or varies_within(settings, name, ["attack"])
    ]


def _format_label(setting: Setting, columns: Sequence[str]) -> str:
    """Format `columns` of `setting` for a legend or a title, such as "noise, eps 10/255"."""

    def format_column(name: str, value: Any) -> str:
        if name == "attack":
            return str(value).rpartition(".py:")[2]
        if name in ("model", "norm"):
            return str(value)
        return f"{name.replace('_', ' ')} {format_radius(value) if name == 'eps' else value}"

    return ", ".join(
        format_column(name, setting[name]) for name in columns if setting[name] is not None
    )


def plot_sweep_rates(groups: Sequence[Group]) -> plots.Figure:
    """Plot curves against the numeric setting with the most values, or bars if none varies."""
    columns = _get_varying_columns(groups)
    settings = [group.setting for group in groups]
    rates: list[Any] = [group.summarize("fooling_rate") for group in groups]
    numeric_columns = [
        name
        for name in columns
        if name != "run" and all(type(setting[name]) in (int, float) for setting in settings)
    ]
    if not numeric_columns:
        labels = [_format_label(setting, columns or ["attack"]) for setting in settings]
        return plots.plot_bars(dict(zip(labels, rates, strict=True)))

    x_column = max(numeric_columns, key=lambda name: count_combinations(settings, name))
    # Each norm gets its own panel, because radii of different norms are not comparable.
    panel_columns = [name for name in columns if name in ("model", "evaluated_on", "norm")]
    line_columns = [name for name in columns if name not in (x_column, *panel_columns)]
    panels: dict[str, plots.Curves] = defaultdict(lambda: defaultdict(dict))
    x_labels = {}
    for setting, rate in zip(settings, rates, strict=True):
        title = _format_label(setting, panel_columns or ["model"])
        panels[title][_format_label(setting, line_columns or ["attack"])][setting[x_column]] = rate
        eps_label = _EPS_LABELS.get(setting["norm"], "radius")
        x_labels[title] = eps_label if x_column == "eps" else x_column.replace("_", " ")
    return plots.plot_curves(panels, list(x_labels.values()))


def _downsample_curve(values: np.ndarray) -> np.ndarray:
    """Average consecutive values, so that at most `_MAX_POINT_COUNT` remain."""
    windows = np.array_split(values, min(_MAX_POINT_COUNT, len(values)))
    return np.array([window.mean() for window in windows])


def _average_histories(group: Group) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return (steps, mean over seeds) for each quantity, up to the end of the shortest run."""
    directories = [
        score.directory for score in group.scores if FILE_NAME in score.directory.list_names()
    ]
    runs = [load_perturbation(str(directory)) for directory in directories[:_MAX_SEED_COUNT]]
    runs = [run for run in runs if run.history]
    if not runs:
        return {}
    steps = min((run.history_steps for run in runs), key=lambda run_steps: run_steps[-1])
    curves = {}
    for name in runs[0].history:
        if name != "gradients" and all(name in run.history for run in runs):
            values = [np.interp(steps, run.history_steps, run.history[name]) for run in runs]
            curves[name] = (_downsample_curve(steps), _downsample_curve(np.mean(values, axis=0)))
    return curves


def plot_sweep_histories(groups: Sequence[Group]) -> plots.Figure | None:
    """Plot a row of panels for each attack, or return None if no run has a history."""
    groups_by_attack: dict[str, dict[str, Group]] = defaultdict(dict)
    for group in groups:
        # A run that is evaluated on several models is in several groups, but has one history.
        groups_by_attack[group.setting["attack"]].setdefault(str(group.scores[0].directory), group)
    rows: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for attack, groups_by_run in groups_by_attack.items():
        stride = math.ceil(len(groups_by_run) / _MAX_LINE_COUNT)
        selected_groups = list(groups_by_run.values())[::stride]
        for group in selected_groups:
            label = _format_label(group.setting, _get_varying_columns(selected_groups) or ["eps"])
            for name, curve in _average_histories(group).items():
                rows[attack][name.replace("_", " ")][label] = curve
    return plots.plot_histories(rows) if rows else None
