"""Figures of perturbations, alone or beside the images that they attack."""

import math
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from uapjax.core.classifier import Classifier
from uapjax.core.pixels import convert_to_float
from uapjax.data.reader import Reader
from uapjax.research.reports.plots import COLOURS, use_style
from uapjax.run.inference import EvaluationCondition, predict_rows
from uapjax.store.perturbation import Perturbation

_EXAMPLE_COUNT = 6
_CELL_WIDTH = 1.3  # inches
_CELL_HEIGHT = _CELL_WIDTH + 0.4  # inches; the image and its caption
_IMAGE_SIDE = 0.92 * _CELL_WIDTH


def _draw_cell(
    figure: Figure, row: int, column: int, image: np.ndarray, caption: str, is_fooled: bool = False
) -> None:
    """Draw an (H, W, C) float `image` below at most two lines of `caption`."""
    width, height = figure.get_size_inches()
    left = (column + 0.04) * _CELL_WIDTH
    bottom = height - (row + 1) * _CELL_HEIGHT + 0.05
    axes = figure.add_axes(
        (left / width, bottom / height, _IMAGE_SIDE / width, _IMAGE_SIDE / height)
    )
    rgb_or_grey = image if image.shape[2] == 3 else image.mean(axis=2)
    axes.imshow(np.clip(rgb_or_grey, 0, 1), cmap="gray", vmin=0, vmax=1)
    lines = [part for line in caption.splitlines() for part in textwrap.wrap(line, 20)]
    colour = COLOURS[1] if is_fooled else "black"
    axes.set_title("\n".join(lines[:2]), color=colour, fontsize=8, y=1, pad=3)
    axes.set_axis_off()


@use_style
def plot_examples(
    classifier: Classifier, reader: Reader, perturbations: Mapping[str, Perturbation]
) -> Figure:
    """Plot a row of clean images, and then each named perturbation with the attacked images."""
    indices = np.random.default_rng(0).permutation(len(reader))[:_EXAMPLE_COUNT]
    pixels = np.asarray(convert_to_float(reader.pixels(indices)))
    conditions = [
        EvaluationCondition(value.delta, threat=value.ball) for value in perturbations.values()
    ]
    decisions = predict_rows(classifier, reader, indices, conditions)  # row 0 is for clean images
    row_count = 1 + len(perturbations)
    column_count = 1 + len(indices)
    figure = Figure((column_count * _CELL_WIDTH, row_count * _CELL_HEIGHT))

    def draw_images(row: int, images: np.ndarray) -> None:
        for index, image in enumerate(images):
            description = classifier.describe_decision(decisions[row][index], decisions[0][index])
            _draw_cell(figure, row, index + 1, image, *description)

    figure.text(0.5 / column_count, 1 - 0.6 / row_count, "clean images", ha="center")
    draw_images(0, pixels)
    for row, (name, perturbation) in enumerate(perturbations.items(), start=1):
        size = perturbation.ball.describe_size_briefly(perturbation.linf, perturbation.l2)
        _draw_cell(figure, row, 0, perturbation.render_image(), f"{name[-20:]}\n{size}")
        draw_images(row, conditions[row - 1].compute_model_inputs(pixels, reader.indices[indices]))
    return figure


@use_style
def plot_patterns(perturbations: Mapping[str, Any]) -> Figure:
    """Plot perturbations at full contrast. The keys of `perturbations` are the captions."""
    column_count = min(_EXAMPLE_COUNT, len(perturbations))
    row_count = math.ceil(len(perturbations) / column_count)
    figure = Figure((column_count * _CELL_WIDTH, row_count * _CELL_HEIGHT))
    for index, (caption, perturbation) in enumerate(perturbations.items()):
        row, column = divmod(index, column_count)
        _draw_cell(figure, row, column, Perturbation.of(perturbation).render_image(), caption)
    return figure
