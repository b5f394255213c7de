"""DeepFool as a pure function of one image."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from uapjax.attacks.deepfool.search import DeepFool, TargetedDeepFool
from uapjax.attacks.deepfool.state import DeepFoolResult
from uapjax.core.classifier import Classifier
from uapjax.core.pixels import check_pixel_range, check_shape, convert_to_float


@jax.jit
def _solve_image(settings: DeepFool, classifier: Classifier, image: Array) -> DeepFoolResult:
    return settings.solve(classifier.prepare(settings.precision), convert_to_float(image))


def deepfool(
    classifier: Classifier,
    image: Any,
    norm: str = "l2",
    candidates: int = 10,
    overshoot: float | Array = 0.02,
    max_steps: int | Array = 50,
    *,
    target: int | str | Array | None = None,
    clip: bool = True,
    screen: bool = False,
    refine: int = 0,
    precision: str = "mixed",
) -> DeepFoolResult:
    """Find a small perturbation that changes the prediction on one image. `jit` and `vmap` apply.

    Each step linearises the logit gaps f_k = z_k - z_original, and moves onto the nearest of their
    zero planes. Without `clip`, that is the k with the smallest |f_k| / ‖∇f_k‖ in the dual norm.
    With `clip`, which the paper lacks, a step stays within [0, 1]. If that lengthens one of the
    first two steps by over a tenth, only 0.4 or 0.7 of it is taken before linearising again.

    Args:
        classifier: the model.
        image: (H, W, C), floats in [0, 1] or uint8.
        norm: "l2" or "linf", the norm to minimise.
        candidates: the number of top classes to consider, the predicted one included.
        overshoot: each step is lengthened by this fraction, to cross the boundary.
        max_steps: after this many steps, the last point is returned with `success` False.
        target: the class to reach, by index or name. Each step then crosses the boundary between it
            and the current prediction, and `candidates` and `screen` have no effect.
        clip: keep image + perturbation within [0, 1].
        screen: differentiate only the classes whose estimated distance could be the smallest.
        refine: the number of SuperDeepFool rounds. Each projects the perturbation onto the
            boundary's normal and continues the search; the smallest success is returned.
        precision: "mixed" allows bfloat16 in the backward pass; "float32" does not. The logits,
            and therefore `success`, are in float32 either way.

    Returns:
        A `DeepFoolResult`, whose `perturbation` is (H, W, C) and whose other fields are scalars.

    Example:
        >>> affine = Classifier.from_function(
        ...     lambda w, x: x.reshape(-1, 2) @ w - 4.5, jnp.array([3.0, 4.0]), (1, 2, 1))
        >>> result = deepfool(affine, jnp.full((1, 2, 1), 0.5))
        >>> [round(float(r), 4) for r in result.perturbation.ravel()]
        [0.1224, 0.1632]

    References:
        Moosavi-Dezfooli, Fawzi and Frossard, CVPR 2016, for DeepFool.
        Abdollahpoorrostam et al., 2024, for SuperDeepFool.
    """
    image = image if hasattr(image, "dtype") else jnp.asarray(image)
    check_shape(image.shape, classifier.input_shape)
    if clip:
        check_pixel_range(image, "the image")
    settings = DeepFool(norm, candidates, overshoot, max_steps, clip, screen, refine, precision)
    if target is not None:
        target = classifier.resolve_target(target)
        settings = TargetedDeepFool(
            norm, 2, overshoot, max_steps, clip, False, refine, precision, target
        )
    return _solve_image(settings, classifier, image)
