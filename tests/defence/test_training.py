import jax
import numpy as np
import optax
import pytest
from flax import nnx

import uapjax
from tests.core.test_classifier import LinenWithDropout, NnxWithDropout
from tests.helpers import (
    make_random_affine_model,
    make_random_images,
    make_two_class_model,
    make_two_pixel_images,
)
from uapjax import Ball, Classifier, InputError, Training, analysis, train
from uapjax.defence.adversaries import find_min_fooling_scales

IMAGES = make_random_images(40)
LABELS = np.arange(40) % 3


def test_train_matches_reference_loop_and_caches_by_labels(tmp_path):
    model = make_random_affine_model()
    recipe = Training(3, batch_size=40, learning_rate=0.5, optimizer=optax.sgd)
    params = model.params
    for step in range(3):
        gradients = jax.grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(
                model.with_params(p)(IMAGES), LABELS
            ).mean()
        )(params)
        rate = optax.cosine_decay_schedule(0.5, 3)(step)
        params = [
            weight - rate * gradient for weight, gradient in zip(params, gradients, strict=True)
        ]
    for _ in range(2):  # the second comes from the cache
        np.testing.assert_allclose(
            train(model, (IMAGES, LABELS), recipe, cache=tmp_path).params[0], params[0], atol=1e-5
        )
    train(model, (IMAGES, LABELS[::-1] * 0), recipe, cache=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(InputError, match="labels"):
        train(model, IMAGES, recipe)


@pytest.mark.parametrize("library", ["nnx", "linen"])
def test_train_changes_only_parameters(library):
    if library == "nnx":
        model = Classifier.from_nnx(NnxWithDropout(nnx.Rngs(0)), (4, 4, 1))
    else:
        model = Classifier.from_linen(
            LinenWithDropout(), LinenWithDropout().init(jax.random.key(0), IMAGES, False), (4, 4, 1)
        )
    changed = jax.tree.map(
        lambda a, b: bool((a != b).any()),
        model.params,
        train(model, (IMAGES, LABELS), Training(1)).params,
    )
    for path, is_changed in jax.tree.leaves_with_path(changed):
        assert is_changed == any(
            name in jax.tree_util.keystr(path) for name in ("kernel", "bias", "scale")
        )


def test_find_min_fooling_scales_matches_closed_form():
    # These images are 1/7, 0.3/7 and 3.8/7 from the boundary, in each pixel.
    images = make_two_pixel_images((0.5, 0.5), (0.6, 0.6), (0.1, 0.1))
    scales = find_min_fooling_scales(
        make_two_class_model(), images, np.full_like(images, 0.4), levels=10
    )
    np.testing.assert_allclose(scales, [0.4, 0.2, 1], atol=1e-6)


def test_finetune_rounds_attack_latest_weights():
    calls = []

    def craft(classifier, seed):
        calls.append((classifier, seed))
        return np.full((4, 4, 1), 0.01 * seed)

    model = make_random_affine_model()
    first, _ = analysis.finetune_rounds(model, (IMAGES, LABELS), craft, rounds=2, pool=2)
    assert [seed for _, seed in calls] == [1, 2, 3, 4]
    assert calls[1][0] is model and calls[2][0] is first


def test_adversarial_training_reduces_rate_of_new_attack(digits):
    model = uapjax.load_model("strided")
    ball = Ball("linf", 0.2)
    source = uapjax.load_data("digits")
    hardened = analysis.adversarial_training(model, source, ball, Training(8, learning_rate=3e-3))
    original_result, hardened_result = (
        uapjax.evaluate(
            classifier,
            digits[1:],
            uapjax.craft(classifier, source, uapjax.ProjectedNoise(ball, gradients=2000)),
        )
        for classifier in (model, hardened)
    )
    assert (
        hardened_result.fooling_rate < original_result.fooling_rate / 3
        and hardened_result.clean_accuracy > 0.9
    )
