"""Experiment 6: the graph of label changes, and the labels that most fooled images receive."""

import dataclasses
from collections import Counter

from uapjax import analysis
from uapjax.core.classes import get_short_class_name
from uapjax.core.decisions import is_fooled
from uapjax.core.metrics import compute_statistics
from uapjax.research.presets import ExperimentConfig
from uapjax.research.reports import plots
from uapjax.research.reports.graph import plot_label_graph
from uapjax.research.study import Study, run_study


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(ExperimentConfig):
    among_fooled: bool = False
    """Draw i -> j if most fooled images of class i become j. The paper counts all its images."""


# On small images, the paper's algorithm rarely moves most of a class to a single other class.
PRESETS = {
    "smoke": {"among_fooled": True},
    "mnist": {"among_fooled": True},
    "cifar": {"among_fooled": True},
}
TOP_LABEL_COUNT = 10


def save_top_labels(study: Study[Config], counts_by_seed: list[Counter[int]]) -> None:
    """Save the fraction of the fooled images that each of the most frequent labels receives."""
    class_names = study.get_classifier().class_names
    fractions = {}
    for label, _ in sum(counts_by_seed, Counter()).most_common(TOP_LABEL_COUNT):
        values = [counts[label] / max(counts.total(), 1) for counts in counts_by_seed]
        fractions[get_short_class_name(class_names, label)] = compute_statistics(values)
    rows = [{"name": name, "mean": value.mean, "sd": value.sd} for name, value in fractions.items()]
    if rows:  # empty if no image is fooled
        figure = plots.plot_bars(fractions, x_label="share of the fooled images (%)")
        study.save(rows, figure, suffix="_shares")


def run_experiment(study: Study[Config]) -> None:
    class_names = study.get_classifier().class_names
    rows = []
    edges_by_seed = []
    counts_by_seed = []
    for seed in study.config.seeds:
        result = study.evaluate(study.craft(seed=seed))
        edges = analysis.label_graph(result.clean, result.attacked, study.config.among_fooled)
        image_counts = Counter(result.attacked[is_fooled(result.clean, result.attacked)].tolist())
        for label, image_count in image_counts.most_common():
            rows.append(
                {
                    "seed": seed,
                    "label": label,
                    "name": get_short_class_name(class_names, label),
                    "classes": sum(edge.target == label for edge in edges),
                    "fooled_images": image_count,
                    "share_of_fooled": image_count / image_counts.total(),
                }
            )
        edges_by_seed.append(edges)
        counts_by_seed.append(image_counts)

    edges = edges_by_seed[0]  # the graph shows the first seed
    figure = plot_label_graph(edges, class_names)
    study.save(rows, figure, edges=[edge._asdict() for edge in edges])
    save_top_labels(study, counts_by_seed)


if __name__ == "__main__":
    run_study(run_experiment, Config, PRESETS)
