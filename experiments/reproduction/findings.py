"""The paper's findings, each with a function that tests it on the scripts' result files.

A finding has two tests, which are the same for every preset. The effect test checks that the effect
exists. The size test checks that it is about as large as in the paper.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

Record = Mapping[str, Any]  # the contents of a script's JSON file: its "setup" and its "rows"
_TOLERANCE = 0.05  # a size test accepts a value that misses the paper's by this much


class ClaimResult(NamedTuple):
    summary: str  # the measured values, as text
    has_effect: bool
    has_full_size: bool


class Finding(NamedTuple):
    claim: str
    file_stems: tuple[str, ...]  # of the result files that `evaluate` takes
    paper_result: str
    evaluate: Callable[..., ClaimResult | None]  # returns None if the results are insufficient
    effect_test: str  # describes `has_effect`
    size_test: str  # describes `has_full_size`
    common_cause: str  # the usual reason why a test fails


def _average_by(rows: Iterable[Any], *keys: str, value: str = "fooling_rate") -> dict[Any, float]:
    """Return the mean of the column `value` for each value of one key, or tuple of several."""
    groups = defaultdict(list)
    for row in rows:
        groups[itemgetter(*keys)(row)].append(row[value])
    return {key: float(np.mean(values)) for key, values in groups.items()}


def _format_range(rates: Iterable[float]) -> str:
    """Format the range of `rates` as "12.0 to 34.5%", or as "12.0%" if both ends are equal."""
    percentages = [f"{100 * rate:.1f}" for rate in sorted(rates)]
    if percentages[0] == percentages[-1]:
        return f"{percentages[0]}%"
    return f"{percentages[0]} to {percentages[-1]}%"


def _evaluate_fooling_rates(record: Record) -> ClaimResult:
    rates = _average_by(record["rows"], "norm", "model")
    random_rates = _average_by(record["rows"], "norm", "model", value="random_rate")
    summaries = []
    for norm in dict.fromkeys(norm for norm, _ in rates):
        keys = [key for key in rates if key[0] == norm]
        summaries.append(
            f"{norm}: {_format_range(rates[key] for key in keys)}, "
            f"where random noise fools {_format_range(random_rates[key] for key in keys)}"
        )
    return ClaimResult(
        summary="; ".join(summaries),
        has_effect=all(rates[key] > 2 * random_rates[key] for key in rates),
        has_full_size=min(rates.values()) >= 0.778 - _TOLERANCE,
    )


def _evaluate_transfer(record: Record) -> ClaimResult | None:
    rows = [row for row in record["rows"] if row["crafted_on"] != row["evaluated_on"]]
    if not rows:
        return None
    rates = _average_by(rows, "crafted_on", "evaluated_on")
    random_rates = _average_by(rows, "crafted_on", "evaluated_on", value="random_rate")
    return ClaimResult(
        summary=(
            f"{_format_range(rates.values())} on other models; "
            f"random noise {_format_range(random_rates.values())}"
        ),
        has_effect=all(rates[pair] > random_rates[pair] for pair in rates),
        has_full_size=min(rates.values()) >= 0.392 - _TOLERANCE,
    )


def _evaluate_subspace(spectrum_record: Record, rate_record: Record) -> ClaimResult:
    largest = spectrum_record["rows"][0]
    rates = _average_by(rate_record["rows"], "vector")
    (subspace_name, subspace_rate), (_, isotropic_rate) = rates.items()
    return ClaimResult(
        summary=(
            f"largest singular value {largest['normals']:.2f}, against {largest['random']:.2f} for "
            f"random vectors; a random vector from the {subspace_name} fools {subspace_rate:.1%}, "
            f"an isotropic one {isotropic_rate:.1%}"
        ),
        has_effect=largest["normals"] > largest["random"] and subspace_rate > isotropic_rate,
        has_full_size=subspace_rate >= max(0.38 - _TOLERANCE, 3 * isotropic_rate),
    )


def _evaluate_sample_size(record: Record) -> ClaimResult | None:
    rates = _average_by(record["rows"], "fit_images")
    sizes = sorted(rates)
    small_sizes = [size for size in sizes if size <= 500]
    if len(sizes) < 2 or not small_sizes:
        return None
    return ClaimResult(
        summary=", ".join(f"{rates[size]:.1%} from {size:,}" for size in sizes),
        has_effect=rates[sizes[-1]] > rates[sizes[0]],
        has_full_size=rates[small_sizes[-1]] >= 0.30 - _TOLERANCE,
    )


def _evaluate_baselines(record: Record) -> ClaimResult:
    nearest_scale = min((row["scale"] for row in record["rows"]), key=lambda scale: abs(scale - 1))
    rows = [row for row in record["rows"] if row["scale"] == nearest_scale]
    rates = _average_by(rows, "direction")
    best_baseline_rate = max(rate for name, rate in rates.items() if name != "universal")
    margin = rates["universal"] - best_baseline_rate
    formatted_rates = "; ".join(f"{name} {rate:.1%}" for name, rate in rates.items())
    return ClaimResult(
        summary=f"at L2 {255 * rows[0]['l2']:.0f}/255: {formatted_rates}",
        has_effect=margin > 0,
        has_full_size=margin >= 0.5 - _TOLERANCE,
    )


def _evaluate_dominant_labels(record: Record) -> ClaimResult | None:
    class_count = record["setup"]["classes"]
    rows_by_seed = defaultdict(list)  # a seed's rows are sorted by descending image count
    for row in record["rows"]:
        rows_by_seed[row["seed"]].append(row)
    if not rows_by_seed:
        return None
    top_count = max(2, class_count // 100)
    fractions = [
        sum(row["share_of_fooled"] for row in rows[:top_count]) for rows in rows_by_seed.values()
    ]
    mean_fraction = float(np.mean(fractions))
    top_names = dict.fromkeys(rows[0]["name"] for rows in rows_by_seed.values())
    return ClaimResult(
        summary=(
            f"{top_count} of {class_count:,} labels take {_format_range(fractions)} of the fooled "
            f"images, led by {', '.join(top_names)}"
        ),
        has_effect=mean_fraction > 2 * top_count / class_count,
        has_full_size=mean_fraction > 0.5,
    )


def _evaluate_diversity(record: Record) -> ClaimResult | None:
    cosines = [row["absolute_cosine"] for row in record["rows"]]
    if not cosines:
        return None
    return ClaimResult(
        summary=f"{min(cosines):.2f} to {max(cosines):.2f}, with a mean of {np.mean(cosines):.2f}",
        has_effect=max(cosines) < 0.5,
        has_full_size=max(cosines) <= 0.1 + _TOLERANCE,
    )


def _evaluate_fine_tuning(record: Record) -> ClaimResult | None:
    attack = record["setup"]["attack"]["attack"]
    rates = _average_by([row for row in record["rows"] if row["attack"] == attack], "model")
    initial_rate = rates["undefended"]
    round_rates = [rate for name, rate in rates.items() if "round" in name]
    if not round_rates:
        return None
    formatted_rates = " and ".join(f"{rate:.1%}" for rate in round_rates)
    is_still_fooled = round_rates[-1] > initial_rate / 2
    min_decrease = 0.937 - 0.80 - _TOLERANCE
    return ClaimResult(
        summary=f"a fresh attack fools {initial_rate:.1%}, then {formatted_rates}",
        has_effect=is_still_fooled,
        has_full_size=is_still_fooled and round_rates[-1] <= initial_rate - min_decrease,
    )


def _evaluate_adversarial_training(record: Record) -> ClaimResult:
    clean = _average_by(record["rows"], "model", value="clean_accuracy")
    clean_before = clean["undefended"]
    clean_after = clean["adversarial training"]
    attacked = _average_by(record["rows"], "model", "attack", value="attacked_accuracy")
    attacks = {attack for _, attack in attacked}
    attacked_before = min(attacked["undefended", attack] for attack in attacks)
    attacked_after = min(attacked["adversarial training", attack] for attack in attacks)
    return ClaimResult(
        summary=(
            f"accuracy under the strongest fresh attack goes from {attacked_before:.1%} to "
            f"{attacked_after:.1%}, and clean accuracy from {clean_before:.1%} to {clean_after:.1%}"
        ),
        has_effect=attacked_after > (attacked_before + clean_before) / 2,
        has_full_size=attacked_after >= 0.918 - _TOLERANCE,
    )


FINDINGS = (
    Finding(
        claim="One small perturbation fools most images",
        file_stems=("fooling_rates",),
        paper_result="linf: 77.8 to 93.7%; l2: 82.0 to 90.3%",
        evaluate=_evaluate_fooling_rates,
        effect_test=(
            "every model, in both norms, is fooled twice as often as by random noise of the same "
            "size"
        ),
        size_test="no rate is below 72.8%",
        common_cause=(
            "The paper's algorithm levels off, since its steps never shrink and each undoes a part "
            "of the others. Small images also give an attack fewer pixels; and with ten classes, a "
            "tenth of the images already have the dominant label."
        ),
    ),
    Finding(
        claim="It transfers to other models",
        file_stems=("transfer_matrix",),
        paper_result="39.2 to 74.0% on other models",
        evaluate=_evaluate_transfer,
        effect_test="every pair of models beats random noise",
        size_test="no pair is below 34.2%",
        common_cause=(
            "The paper's six models are all convolutional, and trained alike. Transfer is poor "
            "between unlike kinds of network."
        ),
    ),
    Finding(
        claim="The boundary's normals share a small subspace",
        file_stems=("subspace_svd", "subspace_svd_rates"),
        paper_result=(
            "fast decay; a random vector from the top 100 directions fools 38%, an isotropic one "
            "10%"
        ),
        evaluate=_evaluate_subspace,
        effect_test=(
            "the largest singular value is above that of random vectors, and the subspace fools "
            "more"
        ),
        size_test="the subspace fools 33% or more, and three times as many as isotropic noise",
        common_cause=(
            "The leading directions show only when there are many normals, and stand out less when "
            "they are a large part of the whole space."
        ),
    ),
    Finding(
        claim="Few images are enough",
        file_stems=("sample_size",),
        paper_result="over 30% from 500, 68% from 4,000",
        evaluate=_evaluate_sample_size,
        effect_test="the rate grows from the smallest set to the largest",
        size_test="the largest set of at most 500 images gives 25% or more",
        common_cause="The attack is weak on this model at any size.",
    ),
    Finding(
        claim="Simpler directions of the same norm do much worse",
        file_stems=("baselines",),
        paper_result=(
            "at L2 2000/255: universal 85%; one image under 35%; random 10%; data mean negligible"
        ),
        evaluate=_evaluate_baselines,
        effect_test="the universal perturbation beats all five",
        size_test="it leads the best of them by 45 points or more",
        common_cause=(
            "The lead can be no larger than the universal rate in L2; see the first finding."
        ),
    ),
    Finding(
        claim="A few labels dominate",
        file_stems=("dominant_labels",),
        paper_result="separate stars around a few labels",
        evaluate=_evaluate_dominant_labels,
        effect_test=(
            "the top labels (two, or one in a hundred) take twice their even share of fooled images"
        ),
        size_test="they take more than half",
        common_cause=(
            "A weak perturbation moves only the images that are near a boundary, each to its own "
            "runner-up."
        ),
    ),
    Finding(
        claim="Different shuffles give different perturbations",
        file_stems=("diversity",),
        paper_result="absolute cosines of at most 0.1",
        evaluate=_evaluate_diversity,
        effect_test="every cosine is below 0.5",
        size_test="none is above 0.15",
        common_cause=(
            "Runs that settle on the same dominant labels find similar patterns, and with few "
            "classes or few free pixels there are few to choose from."
        ),
    ),
    Finding(
        claim="Fine-tuning on perturbations is no cure",
        file_stems=("finetune",),
        paper_result="a fresh attack fools 93.7%, then about 76 to 80%",
        evaluate=_evaluate_fine_tuning,
        effect_test="after the last round a fresh attack keeps more than half of its rate",
        size_test="the rate has also fallen by 8.7 points or more",
        common_cause=(
            "With few classes, ten perturbations cover more of those that an attack can find. With "
            "little training, the network hardly changes."
        ),
    ),
    Finding(
        claim="Universal adversarial training defends (Shafahi et al., AAAI 2020)",
        file_stems=("finetune",),
        paper_result="accuracy under attack goes from 9.2% to 91.8% on CIFAR-10",
        evaluate=_evaluate_adversarial_training,
        effect_test="it wins back more than half of the accuracy that the attack took",
        size_test="accuracy under attack is 86.8% or more",
        common_cause=(
            "The script fine-tunes a trained network for a few epochs. The published figure is for "
            "a network that was trained against the adversary from the start."
        ),
    ),
)
