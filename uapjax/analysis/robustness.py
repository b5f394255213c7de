"""Training against universal perturbations. Evaluate the trained model with a new attack."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from uapjax.core.classifier import Classifier
from uapjax.core.threats import Ball
from uapjax.defence.adversaries import PerturbationPool, UniversalAdversary
from uapjax.defence.training import Training
from uapjax.run.training import train


def finetune_rounds(
    classifier: Classifier,
    data: Any,
    craft: Callable[[Classifier, int], Any],
    rounds: int = 3,
    pool: int = 10,
    recipe: Training = Training(learning_rate=1e-4),
    **options: Any,
) -> Iterator[Classifier]:
    """Fine-tune a classifier on pools of universal perturbations.

    Each round crafts a pool of perturbations for the current weights, and then trains on `data`
    with a `PerturbationPool` of them.

    Args:
        classifier: The model to start from.
        data: The labelled training images.
        craft: `craft(classifier, seed)` returns an (H, W, C) array or a `Perturbation`. The seeds
            count up from 1 over all rounds.
        rounds: The number of rounds.
        pool: The number of perturbations in each round.
        recipe: The training settings of each round. Its `adversary` is replaced.
        **options: Keyword arguments of `uapjax.train`.

    Yields:
        The classifier after each round.

    Example:
        >>> def craft(model, seed):
        ...     return uapjax.craft(model, data, attack, seed)
        >>> *_, fine_tuned = finetune_rounds(model, data, craft, rounds=2)  # doctest: +SKIP

    References:
        Moosavi-Dezfooli et al., "Universal adversarial perturbations", CVPR 2017.
    """
    for round_index in range(rounds):
        seeds = range(1 + round_index * pool, 1 + (round_index + 1) * pool)
        deltas: Any = np.stack([np.asarray(craft(classifier, seed)) for seed in seeds])
        round_recipe = recipe.replace(adversary=PerturbationPool(deltas))
        classifier = train(classifier, data, round_recipe, round_index, **options)
        yield classifier


def adversarial_training(
    classifier: Classifier,
    data: Any,
    ball: Ball,
    recipe: Training = Training(),
    margin: float = 4 / 3,
    **options: Any,
) -> Classifier:
    """Train a classifier against universal perturbations that are updated with its weights.

    Args:
        classifier: The model to start from.
        data: The labelled training images.
        ball: The threat to defend against.
        recipe: The training settings. Its `adversary` is replaced.
        margin: The adversary's radius as a multiple of `ball.radius`. It is above 1 because the
            adversary lags behind a new attack. An L∞ radius is capped at 1.
        **options: Keyword arguments of `uapjax.train`.

    Returns:
        A copy of the classifier with the trained weights.

    Example:
        >>> hardened = adversarial_training(model, data, Ball("linf", 0.3))  # doctest: +SKIP

    References:
        Shafahi et al., "Universal adversarial training", AAAI 2020.
    """
    radius = min(margin * float(ball.radius), 1) if ball.norm == "linf" else margin * ball.radius
    adversary = UniversalAdversary(Ball(ball.norm, radius))
    return train(classifier, data, recipe.replace(adversary=adversary), **options)
