import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import uapjax
from tests.helpers import (
    WIDE_SHAPE,
    WideNet,
    apply_affine,
    compute_relative_error,
    make_affine_model,
    make_random_affine_model,
    make_random_images,
    make_two_class_model,
    make_two_pixel_images,
    record_compilations,
    start_process,
    wait_for_process,
)
from uapjax import Classifier, InputError
from uapjax.store import digests

SHAPE = (4, 4, 1)


class NnxWithDropout(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.BatchNorm(1, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(16, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.norm(x)).reshape(len(x), -1))


class LinenWithDropout(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        x = linen.Dropout(0.5, deterministic=not train)(linen.BatchNorm(not train)(x))
        return linen.Dense(3)(x.reshape(len(x), -1))


def test_from_nnx_runs_an_independent_copy_in_inference_mode():
    model = NnxWithDropout(nnx.Rngs(0))
    images = make_random_images(5)
    classifier = Classifier.from_nnx(model, input_shape=SHAPE)
    expected = model.head(images.reshape(5, -1) / np.sqrt(1 + 1e-5))
    np.testing.assert_allclose(classifier(images), expected, atol=1e-3)
    assert not model.dropout.deterministic
    assert not model.norm.use_running_average
    assert not model.norm.mean[...].any()

    model.head.bias[...] += 1
    np.testing.assert_allclose(classifier(images), expected, atol=1e-3)
    attack = uapjax.UniversalDeepFool(uapjax.Ball("linf", 0.3))
    assert uapjax.craft(classifier, images, attack).delta.any()


def test_from_linen_runs_in_inference_mode():
    images = make_random_images(5)
    variables = LinenWithDropout().init(jax.random.key(0), images, train=False)
    classifier = Classifier.from_linen(LinenWithDropout(), variables, input_shape=SHAPE)
    expected = LinenWithDropout().apply(variables, images, train=False)
    np.testing.assert_allclose(classifier(images), expected, atol=1e-3)


def test_classifier_with_same_architecture_and_new_weights_compiles_nothing():
    images = make_random_images(2)

    def attack_new_models(seed):
        variables = LinenWithDropout().init(jax.random.key(seed), images, train=False)
        uapjax.deepfool(Classifier.from_linen(LinenWithDropout(), variables, SHAPE), images[0])
        uapjax.deepfool(Classifier.from_nnx(NnxWithDropout(nnx.Rngs(seed)), SHAPE), images[0])

    attack_new_models(0)
    with record_compilations() as compilations:
        attack_new_models(1)
    assert not compilations


@pytest.mark.parametrize(
    ("final_layer", "message"),
    [
        (jax.nn.softmax, "not logits"),
        (lambda z: jax.nn.sigmoid(z[:, 1]), "not logits"),
        (lambda z: jax.nn.sigmoid(z[:, jnp.array([1, 1, 1])] + jnp.arange(3)), "final sigmoid"),
        (lambda z: (z + 1) / jnp.linalg.norm(z + 1, axis=1, keepdims=True), "Encoder"),
        (lambda z: z - z.mean(axis=0), "inference mode"),
        (lambda z: (z, z), "not a tuple"),
        (lambda z: z[:, None, :], "shape"),
    ],
)
def test_from_function_rejects_outputs_that_are_not_logits(final_layer, message):
    def apply(params, images):
        return final_layer(apply_affine(params, images))

    with pytest.raises(InputError, match=message):
        Classifier.from_function(apply, make_two_class_model().params, (1, 2, 1))


def test_from_function_accepts_logits_that_resemble_probabilities():
    assert make_affine_model([[1, -1], [0, 0]], [0, 1]).num_classes == 2
    assert make_affine_model(np.zeros((2, 2)), [1, 0]).num_classes == 2


def test_call_scales_uint8_to_unit_range():
    white = np.full((1, 1, 2, 1), 255, np.uint8)
    np.testing.assert_array_equal(
        make_two_class_model()(white), make_two_class_model()(make_two_pixel_images((1, 1)))
    )


@pytest.mark.parametrize(("factor", "hint"), [(255, "divide by 255"), (-4, "normalisation")])
@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_call_rejects_pixels_in_other_units(factor, hint, to_array):
    with pytest.raises(InputError, match=hint):
        make_random_affine_model()(to_array(make_random_images(2) * factor))


def test_classifier_digest_depends_on_weights_code_and_closures():
    def make_closure_model(weights, activation=jnp.tanh):
        return Classifier.from_function(
            lambda _, x: activation(x.reshape(-1, 2) @ weights), None, (1, 2, 1)
        )

    identity = np.eye(2, dtype=np.float32)
    models = [
        make_closure_model(identity),
        make_closure_model(np.float32([[1, 2], [3, 4]])),
        make_closure_model(identity, jnp.sin),
        make_two_class_model(),
        make_two_class_model(2),
    ]
    assert len(set(map(digests.hash_classifier, models))) == len(models)
    assert digests.hash_classifier(make_closure_model(identity)) == digests.hash_classifier(
        models[0]
    )


def test_ensemble_with_different_input_sizes_averages_logits():
    small = make_random_affine_model(0)
    large = make_random_affine_model(1, (8, 8, 1))
    images = make_random_images(3)
    ensemble = uapjax.ensemble([small, large])
    enlarged = jax.image.resize(images, (3, 8, 8, 1), "bilinear")
    np.testing.assert_allclose(ensemble(images), (small(images) + large(enlarged)) / 2, atol=1e-4)
    assert uapjax.minimal_perturbations(ensemble, images).success.all()


def test_ensemble_rejects_different_class_counts():
    with pytest.raises(InputError, match="same classes"):
        uapjax.ensemble([make_random_affine_model(0), make_random_affine_model(classes=3)])


def test_import_loads_no_optional_library():
    code = (
        "import sys, uapjax; uapjax.craft, uapjax.load_model, uapjax.evaluate; print(*sys.modules)"
    )
    loaded_modules = set(wait_for_process(start_process("-c", code)).split())
    assert not {"torch", "matplotlib", "tensorflow_datasets"} & loaded_modules


def test_package_resolves_every_public_name():
    assert all(getattr(uapjax, name) for name in uapjax.__all__)


def test_replace_on_prepared_classifier_uses_new_weights():
    first = Classifier.from_nnx(WideNet(nnx.Rngs(0)), WIDE_SHAPE)
    second = Classifier.from_nnx(WideNet(nnx.Rngs(1)), WIDE_SHAPE)
    images = make_random_images(2, WIDE_SHAPE)
    replaced = first.prepare().replace(params=second.params)
    np.testing.assert_allclose(replaced(images), second(images), atol=1e-5)


def test_features_of_nnx_model_are_ordered_and_differentiable():
    model = WideNet(nnx.Rngs(0))
    images = make_random_images(2, WIDE_SHAPE)
    classifier = Classifier.from_nnx(model, WIDE_SHAPE).prepare()
    features = classifier.features(images)
    assert list(features) == ["stem", "conv", "norm", "point", "tokens", "head"]
    np.testing.assert_allclose(features["head"], classifier(images), atol=1e-5)
    actual = jax.grad(lambda x: jnp.square(classifier.features(x)["conv"]).sum())(images)
    expected = jax.grad(lambda x: jnp.square(model.conv(model.stem(x - 0.5))).sum())(images)
    assert compute_relative_error(actual, expected) < 1e-4


def test_features_of_linen_module_number_repeated_calls():
    class RepeatedLayer(linen.Module):
        @linen.compact
        def __call__(self, x):
            layer = linen.Dense(16)
            block = linen.remat(linen.Dense)(3, name="block")
            return block(layer(layer(x.reshape(len(x), -1))))

    images = make_random_images(2)
    variables = RepeatedLayer().init(jax.random.key(0), images)
    features = Classifier.from_linen(RepeatedLayer(), variables, SHAPE).features(images)
    kernel = variables["params"]["Dense_0"]["kernel"]
    np.testing.assert_allclose(features["Dense_0:2"], features["Dense_0"] @ kernel, atol=1e-5)


def test_features_of_plain_function_are_numbered():
    classifier = make_random_affine_model()
    images = make_random_images(2)
    expected = images.reshape(2, -1) @ classifier.params[0]
    np.testing.assert_allclose(classifier.features(images)["dense0"], expected, atol=1e-5)
