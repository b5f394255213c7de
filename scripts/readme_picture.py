"""Render docs/example.png from scikit-image's sample images, which may be redistributed.

python scripts/readme_picture.py FIT_PHOTOS
"""

import sys
from pathlib import Path

from skimage import data

import uapjax
from uapjax.research.reports import gallery, plots

OUTPUT_PATH = Path(__file__).parents[1] / "docs/example.png"


def main(fit_directory: str) -> None:
    classifier = uapjax.load_model("resnet18")
    attack = uapjax.ProjectedNoise(uapjax.Ball("linf", 10 / 255), gradients=800)
    perturbation = uapjax.craft(classifier, uapjax.load_data(fit_directory), attack)
    sample_reader = uapjax.Reader([data.chelsea(), data.coffee(), data.rocket()], classifier)
    figure = gallery.plot_examples(classifier, sample_reader, {"the pattern": perturbation})
    OUTPUT_PATH.write_bytes(plots.render_figure(figure, "png", 160))


if __name__ == "__main__":
    main(sys.argv[1])
