"""Published recipes, as settings of `ProjectedNoise`.

Each function takes the threat, and keywords that override any setting. With `gradients` below the
published budget, and no `batch_size`, the batch shrinks so that the run still has 200 steps, and
the step size follows the radius and decays along a cosine.

Example:
    >>> from uapjax import Ball
    >>> spgd(Ball("linf", 0.1)).batch_size, spgd(Ball("linf", 0.1), gradients=5000).batch_size
    (250, 25)
"""

from collections.abc import Callable
from typing import Any

import optax

from uapjax.attacks.base import Attack
from uapjax.attacks.data_free import DataFree
from uapjax.attacks.fast_universal import FastUniversalDeepFool
from uapjax.attacks.gradient_free import GradientFree
from uapjax.attacks.noise.attack import ProjectedNoise
from uapjax.attacks.noise.estimators import Aggregated, Minibatch
from uapjax.attacks.noise.tiles import ScaledTile
from uapjax.attacks.published import activation_maximization as data_free
from uapjax.attacks.published import losses
from uapjax.attacks.published.maximin import DynamicMaximin
from uapjax.attacks.universal import UniversalDeepFool
from uapjax.attacks.views import shift_randomly
from uapjax.core.threats import Threat
from uapjax.errors import InputError, check_count

_MIN_STEP_COUNT = 200
_MIN_BATCH_SIZE = 4
_PUBLISHED_RADIUS = 10 / 255
# Turns off what the defaults add to the published recipes.
_BASELINE: dict[str, Any] = {
    "schedule": "constant",
    "tile": 0,
    "augment": False,
    "smooth_clip": False,
    "trials": 1,
    "max_amplification": 1.0,
    "estimator": Minibatch(),
    "precision": "float32",
}


_SIGN_STEPS: dict[str, Any] = {
    "optimizer": optax.sign_sgd,
    "loss": "clamped",
    "batch_size": 250,
    "step_fraction": 0.1,
}


def adamw_with_decay(learning_rate: Any) -> optax.GradientTransformation:
    """Return AdamW with PyTorch's default weight decay."""
    return optax.adamw(learning_rate, weight_decay=0.01)


def _fit_to_budget(
    recipe: dict[str, Any], changes: dict[str, Any], radius: float
) -> dict[str, Any]:
    """Return the settings that make `recipe`, published for `radius`, suit a smaller budget."""
    budget = changes.get("gradients")
    if budget is None or changes.get("batch_size") is not None:
        return {}
    check_count("gradients", budget)
    if budget >= recipe.get("gradients", _MIN_STEP_COUNT * recipe["batch_size"]):
        return {}
    estimator = changes.get("estimator") or recipe["estimator"]
    if isinstance(estimator, DynamicMaximin) and "estimator" not in changes:
        estimator = estimator.truncate_to_first_step()
    gradients_per_image = estimator.gradients(recipe["batch_size"]) / recipe["batch_size"]
    batch_size = max(int(budget / gradients_per_image / _MIN_STEP_COUNT), _MIN_BATCH_SIZE)
    return {
        "batch_size": min(batch_size, recipe["batch_size"]),
        "estimator": estimator,
        "schedule": "cosine",
        "learning_rate": None,
        "step_fraction": recipe.get("step_fraction") or recipe["learning_rate"] / radius,
    }


def _build_attack(
    ball: Threat,
    changes: dict[str, Any],
    attack_class: type[ProjectedNoise] = ProjectedNoise,
    radius: float = _PUBLISHED_RADIUS,
    **recipe: Any,
) -> ProjectedNoise:
    recipe = _BASELINE | recipe
    if "step_fraction" in changes and "learning_rate" in recipe:
        changes = {"learning_rate": None} | changes
    return attack_class(ball, **(recipe | _fit_to_budget(recipe, changes, radius) | changes))


def _reject_target(name: str, changes: dict[str, Any]) -> None:
    if changes.get("target") is not None and "loss" not in changes:
        raise InputError(f"{name}'s loss does not depend on a class, so it takes no target")


def _select_loss(changes: dict[str, Any], untargeted_loss: Any, targeted_loss: Any) -> Any:
    return untargeted_loss if changes.get("target") is None else targeted_loss


def _build_data_free(ball: Threat, changes: dict[str, Any], **recipe: Any) -> ProjectedNoise:
    _reject_target("this attack", changes)
    attack_class = data_free.ActivationMaximization
    return _build_attack(ball, changes, attack_class, optimizer=optax.adam, **recipe)


def classic(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return the classic MNIST recipe: Adam at 0.05 on cross-entropy, with a penalty of 0.01·Σv².

    Its batches have 128 images, and its budget is that of the default attack.
    """
    return _build_attack(
        ball,
        changes,
        radius=0.3,
        optimizer=optax.adam,
        loss="cross_entropy",
        learning_rate=0.05,
        penalty=0.01,
        batch_size=128,
    )


def spgd(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return SPGD: sign steps of a tenth of the radius, on cross-entropy clamped at 9.

    The step, the batches of 250 and the 200,000 gradients are those of SGA's code, whose own SPGD
    command has `loss="logit"`.

    References:
        Shafahi et al., "Universal adversarial training", AAAI 2020.
    """
    return _build_attack(ball, changes, **_SIGN_STEPS, gradients=200_000)


def sga(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return SGA: as SPGD, but each step follows the mean gradient of 100 inner steps on 10 images.

    It takes 800,000 gradients.

    References:
        Liu et al., ICCV 2023: stochastic gradient aggregation.
    """
    return _build_attack(ball, changes, **_SIGN_STEPS, gradients=800_000, estimator=Aggregated())


def df_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return DF-UAP: Adam at 0.005 on the logit margin clamped at 10, for 2,000 batches of 32.

    With a target, only the target's logit is differentiated.

    References:
        Zhang et al., "Understanding adversarial examples from the mutual influence of images and
        perturbations", CVPR 2020.
    """
    loss = _select_loss(changes, losses.df_uap_margin, losses.df_uap_targeted_margin)
    return _build_attack(
        ball,
        changes,
        optimizer=optax.adam,
        loss=loss,
        learning_rate=0.005,
        batch_size=32,
        gradients=64_000,
    )


def cosine_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return Cosine-UAP: 1,000 steps that lower the cosine between clean and attacked logits.

    This is its form with real images. No code from its authors was found, so Adam at 0.005 and
    batches of 32 are those of DF-UAP.

    References:
        Zhang et al., "Data-free universal adversarial perturbation and black-box attack",
        ICCV 2021.
    """
    _reject_target("Cosine-UAP", changes)
    return _build_attack(
        ball,
        changes,
        optimizer=optax.adam,
        loss=losses.uncentered_cosine,
        learning_rate=0.005,
        batch_size=32,
        gradients=32_000,
    )


def fg_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return FG-UAP: Adam at 0.02 on the cosine between the inputs of the last linear layer.

    It takes two epochs of 10,000 images, in batches of 32. With a target, it adds a tenth of the
    cross-entropy. Unlike the authors' code, it shifts and mirrors images in place of random crops,
    clips x + v, and does not select an epoch on the test set.

    References:
        Ye et al., "FG-UAP: feature-gathering universal adversarial perturbation", IJCNN 2023.
    """
    loss = _select_loss(changes, losses.fg_uap_cosine, losses.fg_uap_targeted_cosine)
    return _build_attack(
        ball,
        changes,
        optimizer=optax.adam,
        loss=loss,
        learning_rate=0.02,
        penalty=0.5e-5,
        augment=shift_randomly,
        batch_size=32,
        gradients=20_000,
    )


def dm_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return DM-UAP: AdamW at 0.1, after ten steps that harden the weights and ten on each image.

    It takes 80 steps on batches of 125, with the authors' radii for VGG-19. Under a smaller budget,
    each descent stops after one step. Unlike their code, it keeps batch norm frozen, grows the
    radii with every step, starts from zero and clips x + v.

    References:
        Zhang et al., "Improving generalization of universal adversarial perturbation via dynamic
        maximin optimization", AAAI 2025.
    """
    return _build_attack(
        ball,
        changes,
        optimizer=adamw_with_decay,
        loss="clamped",
        learning_rate=0.1,
        estimator=DynamicMaximin(),
        batch_size=125,
        gradients=210_000,
    )


def tsc_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return TSC-UAP: sign steps of 0.8 of the radius, on a tile of half the image's side.

    The loss is cross-entropy clamped at 12, for 200 batches of 100.

    References:
        Huang et al., "Texture re-scalable universal adversarial perturbation", IEEE TIFS 2024.
    """
    return _build_attack(
        ball,
        changes,
        optimizer=optax.sign_sgd,
        loss=losses.tsc_uap_cross_entropy,
        step_fraction=0.8,
        tile=ScaledTile(2),
        batch_size=100,
        gradients=20_000,
    )


def gd_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return GD-UAP, which needs no data: raise every convolution's energy on Gaussian noise.

    It takes 40,000 steps of Adam at 0.1/255 on batches of 25. Every 200 steps it halves v if most
    of v is stuck at the bound. Unlike the authors' code, it reads activations before their bias,
    starts from small noise, and does not select its stopping point on real images.

    References:
        Mopuri et al., "Generalizable data-free objective for crafting universal adversarial
        perturbations", IEEE TPAMI 2019.
    """
    return _build_data_free(
        ball,
        changes,
        loss=losses.gd_uap_energy,
        augment=data_free.sample_gaussian,
        learning_rate=0.1 / 255,
        batch_size=25,
        gradients=1_000_000,
    )


def trm_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return TRM-UAP, which needs no data: raise positive activations and lower negative ones.

    It takes 10,000 steps of Adam at 0.1 on one jigsaw, with the authors' settings for VGG-16.
    It departs from their code as `gd_uap` does. Also, the jigsaws have a random number of cuts in
    place of a curriculum, and the negative term follows the paper, where the code reads the
    positive activations again.

    References:
        Liu et al., "TRM-UAP", ICCV 2023.
    """
    return _build_data_free(
        ball,
        changes,
        loss=losses.trm_uap_ratio,
        augment=data_free.sample_jigsaw,
        learning_rate=0.1,
        batch_size=1,
        gradients=10_000,
    )


def psp_uap(ball: Threat, **changes: Any) -> ProjectedNoise:
    """Return PSP-UAP, which needs no data: raise activations on random crops of the perturbation.

    It takes 10,000 steps of Adam at 0.1 on ten transformed crops, each weighted by 1/KL, with the
    authors' settings for ResNet-50. It departs from their code as `gd_uap` does. Also, each crop is
    square and has its own jigsaw, and the logarithm is taken for each image and not for the batch.

    References:
        Lee et al., "Data-free universal adversarial perturbation with pseudo-semantic prior",
        CVPR 2025.
    """
    return _build_data_free(
        ball,
        changes,
        loss=losses.psp_uap_energy,
        augment=data_free.sample_jigsaw,
        estimator=data_free.PseudoSemanticPrior(),
        learning_rate=0.1,
        batch_size=10,
        gradients=100_000,
    )


BY_NAME: dict[str, Callable[..., Attack]] = {
    "noise": ProjectedNoise,
    "deepfool": UniversalDeepFool,
    "fast-deepfool": FastUniversalDeepFool,
    "data-free": DataFree,
    "gradient-free": GradientFree,
    "classic": classic,
    "spgd": spgd,
    "sga": sga,
    "df-uap": df_uap,
    "cosine-uap": cosine_uap,
    "fg-uap": fg_uap,
    "dm-uap": dm_uap,
    "tsc-uap": tsc_uap,
    "gd-uap": gd_uap,
    "trm-uap": trm_uap,
    "psp-uap": psp_uap,
}
