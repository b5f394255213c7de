"""The attacks and budgets of the audit. Any change to its results needs a new `PROTOCOL` name."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from uapjax.attacks.base import Attack
from uapjax.attacks.distillation import SurrogateTransfer
from uapjax.attacks.gradient_free import GradientFree
from uapjax.attacks.noise.attack import ProjectedNoise
from uapjax.attacks.noise.defaults import count_small_input_gradients, is_large_input
from uapjax.attacks.noise.estimators import Minibatch
from uapjax.core.classifier import Classifier
from uapjax.core.threats import Threat
from uapjax.run.results import Evaluation
from uapjax.store.perturbation import Perturbation

PROTOCOL = "standard-1"
DRAW_COUNT = 5  # over which a randomised model is scored
_FULL_RUNS = ("default 1", "default 2", "straight-through")
_CONTINUED_COUNT = 4

# What an attack reads: the model's gradient, its straight-through gradient, or only its outputs.
type Access = Literal["gradient", "straight-through", "outputs", "none"]


class Trial(NamedTuple):
    """One attack of the protocol."""

    name: str
    attack: Attack
    access: Access
    initial_delta: Any = None


class Candidate(NamedTuple):
    """A trial's result, and its scores on the validation images."""

    name: str
    access: Access
    perturbation: Perturbation
    validation: Evaluation


class Sizes(NamedTuple):
    gradients: int  # of one run of the default attack
    target_count: int
    max_validation_images: int
    tile: int  # other than that of the default attack
    surrogate_gradients: int
    queries: int  # of the gradient-free attack


def select_sizes(shape: tuple[int, ...]) -> Sizes:
    """Return the protocol's sizes for inputs of `shape`. They do not depend on the device."""
    if is_large_input(shape):
        return Sizes(5000, 3, 1000, 16, 2500, 10_000)
    gradients = count_small_input_gradients(shape)
    return Sizes(gradients, 10, 5000, 4, 2 * gradients, 4 * gradients)


def find_best(candidates: Sequence[Candidate]) -> Candidate:
    """Return the candidate with the highest validation rate; of equal ones, the first."""
    return max(candidates, key=lambda candidate: candidate.validation.fooling_rate)


def _rank_classes(candidates: Sequence[Candidate], class_count: int) -> list[int]:
    """Return all classes, by the number of images that the attacks so far have sent to each."""
    scores = Counter[int]()
    for candidate in candidates:
        for label, fraction in candidate.validation.destinations.items():
            scores[label] += fraction * candidate.validation.fooling_rate  # type: ignore[assignment]
    return sorted(range(class_count), key=lambda label: -scores[label])


def iterate_trials(
    classifier: Classifier, ball: Threat, get_candidates: Callable[[], Sequence[Candidate]]
) -> Iterator[list[Trial]]:
    """Yield groups of trials that share a program. Later ones depend on `get_candidates()`."""
    sizes = select_sizes(classifier.input_shape)
    budget = sizes.gradients
    default = ProjectedNoise(ball, gradients=budget, precision="mixed")
    short_run = default.replace(gradients=budget // 4, estimator=Minibatch())
    yield [Trial(f"default {number}", default, "gradient") for number in (1, 2)]
    yield [Trial("cosine, whole image", short_run.replace(loss="cosine", tile=0), "gradient")]
    tiled_run = short_run.replace(loss="log_odds", tile=sizes.tile)
    yield [Trial("log-odds, tile", tiled_run, "gradient")]
    yield [Trial("straight-through", default, "straight-through")]

    gradient_free = GradientFree(ball, queries=sizes.queries, precision="mixed")
    yield [Trial("gradient-free", gradient_free, "outputs")]
    surrogate = SurrogateTransfer(ball, gradients=sizes.surrogate_gradients, precision="mixed")
    yield [Trial("surrogate", surrogate, "outputs")]

    # The remaining trials follow whichever of the two gradients has done better.
    differentiated = [c for c in get_candidates() if c.access in ("gradient", "straight-through")]
    if not differentiated:
        return
    access = find_best(differentiated).access
    targeted_run = short_run.replace(gradients=budget // sizes.target_count, trials=1)
    targets = _rank_classes(get_candidates(), classifier.num_classes)[: sizes.target_count]
    yield [
        Trial(f"target {label}", targeted_run.replace(target=label), access) for label in targets
    ]

    # A short run can find a better class than a full one, and still trail it.
    short_runs = [c for c in get_candidates() if c.name not in _FULL_RUNS]
    ranked = sorted(short_runs, key=lambda candidate: -candidate.validation.fooling_rate)
    continuation = default.replace(gradients=budget // 2, step_fraction=0.3)
    yield [
        Trial(f"{candidate.name}, continued", continuation, access, candidate.perturbation)
        for candidate in ranked[:_CONTINUED_COUNT]
    ]
