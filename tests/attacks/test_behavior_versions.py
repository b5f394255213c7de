"""Run ids contain each built-in algorithm's `behavior_version`, which must rise if results change.

If a case fails after an intended change, raise the `behavior_version` of its class, or that of
`Algorithm` for shared code, and add the printed values to `PINS` under the new version.
"""

import jax
import numpy as np
import optax
import pytest

import uapjax
from tests.helpers import apply_affine, make_random_affine_model, make_random_images
from uapjax import Ball, DataFree, FastUniversalDeepFool, Patch, ProjectedNoise, Training, presets
from uapjax import UniversalDeepFool as Universal
from uapjax.attacks.deepfool.search import DeepFool
from uapjax.defence.adversaries import PerturbationPool, UniversalAdversary

SMALL = (8, 8, 3)
LARGE = (128, 128, 1)
BALL = Ball("l2", 0.3)
THROUGH = "brightness:0.2+blur:1+rotate:10+resize:0.5+jpeg:90"
# Adam's first steps are the gradient's sign, which rounding can flip. SGD is continuous.
SGD = {"optimizer": optax.sgd, "gradients": 96, "trials": 2}
CASES = {
    "small inputs": (ProjectedNoise(BALL, gradients=96, trials=2), SMALL),
    "large inputs": (ProjectedNoise(BALL, **SGD), LARGE),
    "large inputs, targeted": (ProjectedNoise(BALL, target=1, **SGD), LARGE),
    "linf": (ProjectedNoise(Ball("linf", 0.05), **SGD), SMALL),
    "l1": (ProjectedNoise(Ball("l1", 2.0), loss="margin", **SGD), SMALL),
    "patch": (ProjectedNoise(Patch(3), **SGD), SMALL),
    "encoder": (ProjectedNoise(BALL, augment=True, **SGD), SMALL),
    "through": (ProjectedNoise(BALL, through=THROUGH, **SGD), SMALL),
    "classic": (presets.classic(BALL, gradients=60, batch_size=128), SMALL),
    "sga": (presets.sga(BALL, gradients=240, batch_size=250), SMALL),
    "data-free": (DataFree(BALL, **SGD), SMALL),
    "gd-uap": (presets.gd_uap(BALL, **SGD), SMALL),
    "gradient-free": (uapjax.GradientFree(BALL, **SGD), SMALL),
    "universal": (Universal(BALL, goal=1, max_passes=1, lookahead=4), SMALL),
    "universal, blocks": (Universal(BALL, goal=1, max_passes=1, block_size=4, screen=True), SMALL),
    "fast universal": (FastUniversalDeepFool(BALL, visits=20, tile=3), SMALL),
    "deepfool": (DeepFool(), SMALL),
    "deepfool, refined": (DeepFool("linf", screen=True, refine=1), SMALL),
    "training, pool": (
        Training(2, 8, adversary=PerturbationPool(make_random_images(2, SMALL))),
        SMALL,
    ),
    "training, adversary": (Training(2, 8, adversary=UniversalAdversary(BALL)), SMALL),
}
# (case, the sum of the versions of its class and its base classes) -> summarize(result)
PINS = {
    ("small inputs", 3): [0.3, -1.2525, -1.0382, -0.7796],
    ("large inputs", 3): [0.2073, -1.6333, 0.6635, 2.388],
    ("large inputs, targeted", 3): [0.1904, 0.0158, 0.5882, -0.0401],
    ("linf", 3): [0.5295, -1.6817, 1.6167, -2.0426],
    ("l1", 3): [0.297, -0.4791, 1.4109, -1.6921],
    ("patch", 3): [2.827, 0.4809, 1.0504, 0.0533],
    ("encoder", 3): [0.0307, 0.5952, -0.9219, 1.3417],
    ("through", 3): [0.097, -0.7034, 0.4592, -0.2377],
    ("classic", 3): [0.3, -0.4329, 1.1514, -0.5825],
    ("sga", 3): [0.0849, 0.1991, 1.4948, 0.2383],
    ("data-free", 4): [0.3, 2.0936, 0.2585, 1.8647],
    ("gd-uap", 5): [0.0301, 0.3698, -0.9668, 1.0798],
    ("gradient-free", 4): [0.0563, 0.4934, -0.4016, 0.1254],
    ("universal", 2): [0.2507, 0.3258, -1.3055, 1.9575],
    ("universal, blocks", 2): [0.0723, 2.0556, 0.5609, 1.1895],
    ("fast universal", 2): [0.2184, -1.7883, 0.5605, -0.8163],
    ("deepfool", 1): [0.3777, -0.4672, -0.3827, 0.4486],
    ("deepfool, refined", 1): [0.4653, -0.7386, -0.1682, 0.7294],
    ("training, pool", 2): [0.0836, -1.5655, 0.1754, -0.5761],
    ("training, adversary", 2): [0.0623, 0.1776, 0.2404, -0.1483],
}


def run_case(name):
    algorithm, shape = CASES[name]
    model = make_random_affine_model(0, shape)
    images = make_random_images(20, shape)
    if name == "encoder":
        model = uapjax.Encoder.from_function(apply_affine, model.params, shape)
    if isinstance(algorithm, DeepFool):
        return jax.vmap(algorithm.solve, (None, 0))(model, images).perturbation
    if isinstance(algorithm, Training):
        trained = uapjax.train(model, (images, np.arange(20) % 5), algorithm)
        return trained.params[0] - model.params[0]
    return uapjax.fit(jax.random.key(0), model, images, algorithm).delta


def summarize(array):
    """Return the norm, and three random projections of the unit vector."""
    values = np.ravel(array).astype(np.float64)
    norm = np.linalg.norm(values)
    projections = np.random.default_rng(0).standard_normal((3, values.size)) @ values / norm
    return np.round([norm, *projections], 4).tolist()


@pytest.mark.parametrize("name", CASES)
def test_result_matches_pin_for_behavior_version(name):
    classes = type(CASES[name][0]).__mro__
    version = sum(vars(cls).get("behavior_version", 0) for cls in classes)
    actual = summarize(run_case(name))
    assert actual == pytest.approx(PINS.get((name, version)), abs=5e-3), {(name, version): actual}


def test_every_named_attack_has_a_case():
    pinned_classes = {type(algorithm) for algorithm, _ in CASES.values()}
    assert {type(make_attack(BALL)) for make_attack in presets.BY_NAME.values()} <= pinned_classes
