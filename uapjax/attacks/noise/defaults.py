"""The default settings of `ProjectedNoise`. They depend on the task, not on a model's name."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

from uapjax.attacks.noise.recipes import Recipe
from uapjax.backend.sizing import is_on_cpu
from uapjax.core.classifier import Classifier
from uapjax.core.threats import Threat

_MIN_LARGE_INPUT_SIDE = 128
_TILE_SIZE = 32  # the total stride of most image networks
_BATCH_SIZES = (4, 8, 16, 32, 64)
_STEPS_PER_RESTART = 120  # of the whole run; the restart itself gets a fraction of them

# A tile suits convolutional networks. The whole image suits transformers, but improves more slowly.
# Amplification suits a robust model. On others, runs without it more often find the best class.
_TILED = (
    Recipe(_TILE_SIZE, "blend", step_fraction=1.5, max_amplification=6.0),
    Recipe(_TILE_SIZE, "blend", step_fraction=1.5),
)
_UNTILED = Recipe(0, "cosine", step_fraction=0.3, augmentation_strength=0.5, score_bonus=0.4)
_TARGETED = (
    Recipe(0, "lead", 0.4, max_amplification=6.0, success_set_point=0.7, augmentation_strength=0.5),
)
_SMALL_INPUT = (Recipe(0, "smooth", step_fraction=0.5, logit_std=5.0),)


class Defaults(NamedTuple):
    """A threat's and a model's `attack_defaults` override these fields, and those of `Recipe`."""

    gradients: int
    estimator: str
    augment: bool
    recipes: tuple[Recipe, ...]  # the restarts take them in turn
    challenger: Recipe | None = None  # continues the best restart, and may replace it
    max_trials: int = 10
    gradients_per_trial: int = 1  # of the whole run
    min_gradients: int = 0
    has_random_start: bool = False  # for every loss; a threat may always start at random
    trial_metric: str = "success"  # or "loss"


def is_large_input(shape: tuple[int, ...]) -> bool:
    return min(shape[:2]) >= _MIN_LARGE_INPUT_SIDE


def get_tile_size(shape: tuple[int, ...]) -> int:
    return _TILE_SIZE if is_large_input(shape) else 0


def count_small_input_gradients(shape: tuple[int, ...]) -> int:
    """Return the default budget on a CPU, for an input that is not large."""
    return min(20_000, 25 * math.prod(shape) + 1000)


def select_defaults(classifier: Classifier, threat: Threat, is_targeted: bool) -> Defaults:
    shape = classifier.input_shape
    if is_large_input(shape):
        # Augmentation keeps most images near a decision boundary, so each is worth its gradient.
        defaults = Defaults(5000 if is_on_cpu() else 16_000, "minibatch", True, _TILED, _UNTILED)
        defaults = defaults._replace(gradients_per_trial=1000)
    else:
        gradients = count_small_input_gradients(shape) * (1 if is_on_cpu() else 8)
        defaults = Defaults(gradients, "nearest", False, _SMALL_INPUT)
    overrides = {**threat.attack_defaults, **classifier.attack_defaults}
    if is_targeted and is_large_input(shape):  # the target fixes the class that restarts search for
        defaults = defaults._replace(recipes=_TARGETED, challenger=None, max_trials=1)
        overrides.pop("loss", None)
    recipe_overrides = {name: overrides.pop(name) for name in Recipe._fields if name in overrides}
    defaults = override_recipes(defaults._replace(**overrides), recipe_overrides)
    return defaults._replace(gradients=max(defaults.gradients, defaults.min_gradients))


def override_recipes(defaults: Defaults, overrides: Mapping[str, Any]) -> Defaults:
    """Set fields of all the recipes. A `tile` leaves only the recipes that were made for it."""
    recipes = defaults.recipes
    challenger = defaults.challenger
    if "tile" in overrides:
        is_tiled = isinstance(overrides["tile"], numbers.Integral) and overrides["tile"] != 0
        recipes = recipes if is_tiled or challenger is None else (challenger,)
        challenger = None
    return defaults._replace(
        recipes=tuple(recipe._replace(**overrides) for recipe in recipes),
        challenger=challenger and challenger._replace(**overrides),
    )


def select_batch_size(shape: tuple[int, ...], gradients: int) -> int:
    """Return the largest batch size that leaves enough steps. Large ones fill an accelerator."""
    min_steps = 500 if is_large_input(shape) else 5000
    return max(size for size in _BATCH_SIZES if size <= max(gradients / min_steps, _BATCH_SIZES[0]))


def select_restart_count(defaults: Defaults, gradients: int, step_count: int) -> int:
    limits = gradients // defaults.gradients_per_trial, step_count // _STEPS_PER_RESTART
    return max(int(min(*limits, defaults.max_trials)), 1)
