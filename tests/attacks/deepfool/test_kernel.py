import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.helpers import (
    apply_affine,
    make_affine_model,
    make_random_affine_model,
    make_random_images,
    make_three_class_model,
    make_two_class_model,
    make_two_pixel_images,
)
from uapjax import Classifier, InputError, deepfool, minimal_perturbations

CENTER = make_two_pixel_images((0.5, 0.5))[0]
EXPECTED_PERTURBATION = (0.1224, 0.1632)


def wrap_logits(transform):
    return Classifier.from_function(
        lambda p, x: transform(apply_affine(p, x)), make_two_class_model().params, (1, 2, 1)
    )


CASES = {
    "l2": (make_two_class_model, (0.5, 0.5), {}, EXPECTED_PERTURBATION, 1),
    "linf": (make_two_class_model, (0.5, 0.5), {"norm": "linf"}, (0.145714, 0.145714), 1),
    "the last class": (make_two_class_model, (0.9, 0.9), {}, (-0.22032, -0.29376), 0),
    "nearest, not likeliest": (make_three_class_model, (0.5, 0.5), {}, (0, 0.102), 2),
    "two candidates": (make_three_class_model, (0.5, 0.5), {"candidates": 2}, (0.306, 0), 1),
    "saturated": (
        lambda: make_affine_model([[0, 3], [0, 4]], [0, -5.5]),
        (1, 0.5),
        {},
        (0, 0.1255),
        1,
    ),
    "tiny logits": (lambda: make_two_class_model(1e-6), (0.5, 0.5), {}, EXPECTED_PERTURBATION, 1),
    "huge logits": (lambda: make_two_class_model(1e6), (0.5, 0.5), {}, EXPECTED_PERTURBATION, 1),
    "log-softmax": (
        lambda: wrap_logits(jax.nn.log_softmax),
        (0.5, 0.5),
        {},
        EXPECTED_PERTURBATION,
        1,
    ),
    "one logit": (lambda: wrap_logits(lambda z: z[:, 1]), (0.5, 0.5), {}, EXPECTED_PERTURBATION, 1),
    "one column": (
        lambda: wrap_logits(lambda z: z[:, 1:]),
        (0.5, 0.5),
        {},
        EXPECTED_PERTURBATION,
        1,
    ),
    "a tie": (lambda: make_affine_model([[0, 1], [0, 0]], [0, -0.5]), (0.5, 0.5), {}, (0, 0), 1),
    "no box": (
        lambda: make_affine_model([[0, 1], [0, 0]], [0, -1.5]),
        (0.5, 0.5),
        {"clip": False},
        (1.02, 0),
        1,
    ),
    "the nearest plane is outside the box": (
        lambda: make_affine_model([[0, 1, 0], [0, 0, 1]], [0, -1.05, -0.9]),
        (0.9, 0.5),
        {},
        (0, 0.408),
        2,
    ),
}


@pytest.mark.parametrize("screen", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_deepfool_matches_closed_form(name, screen):
    make_model, point, settings, expected, label = CASES[name]
    result = deepfool(make_model(), make_two_pixel_images(point)[0], screen=screen, **settings)
    np.testing.assert_allclose(result.perturbation.ravel(), expected, atol=1e-3)
    assert (result.label, result.success) == (label, True)
    assert result.steps == (3 if name == "saturated" else 1)


def test_deepfool_with_constant_logits_fails_only_that_row():
    flat_on_the_left = Classifier.from_function(
        lambda p, x: jnp.where(x[:, 0, 0] < 0.2, jnp.array([1.0, 0.0]), apply_affine(p, x)),
        make_two_class_model().params,
        (1, 2, 1),
    )
    result = jax.jit(jax.vmap(deepfool, (None, 0)))(
        flat_on_the_left, make_two_pixel_images((0.1, 0.5), (0.5, 0.5))
    )
    np.testing.assert_array_equal(result.success, [False, True])
    np.testing.assert_allclose(
        result.perturbation.reshape(2, 2), [(0, 0), EXPECTED_PERTURBATION], atol=1e-3
    )


def test_deepfool_with_nan_never_succeeds():
    assert not deepfool(make_two_class_model(), make_two_pixel_images((np.nan, 0.5))[0]).success
    nan_near_boundary = wrap_logits(lambda z: jnp.where(z[:, 1:] > -0.5, jnp.nan, z))
    result = deepfool(nan_near_boundary, CENTER)
    assert not result.success and np.isfinite(result.perturbation).all()
    with pytest.raises(InputError, match="image 1 has NaN"):
        minimal_perturbations(
            make_two_class_model(), make_two_pixel_images((0.5, 0.5), (np.nan, 0.5))
        )
    with pytest.raises(InputError, match="NaN or infinite for image 1"):
        minimal_perturbations(nan_near_boundary, make_two_pixel_images((0.1, 0.1), (0.9, 0.9)))


@given(st.integers(0, 1000), st.sampled_from(["l2", "linf"]))
def test_deepfool_on_affine_model_reaches_optimum(seed, norm):
    model = make_random_affine_model(seed)
    (image,) = make_random_images(1, seed=seed)
    logits = np.asarray(model(image[None])[0])
    weights = np.asarray(model.params[0])
    top = logits.argmax()
    is_other = np.arange(5) != logits.argmax()
    dual = np.linalg.norm(
        weights[:, is_other] - weights[:, [top]], 2 if norm == "l2" else 1, axis=0
    )
    min_norm = ((logits[top] - logits[is_other]) / dual).min()
    measure_norm = uapjax.Ball(norm, 1).measure
    assert measure_norm(deepfool(model, image, norm, clip=False).perturbation) == pytest.approx(
        1.02 * min_norm, abs=1e-4
    )
    refined = deepfool(model, image, norm, clip=False, refine=2)
    assert (
        refined.success
        and min_norm <= measure_norm(refined.perturbation) <= 1.003 * min_norm + 1e-4
    )


def run_reference_deepfool(model, image):
    """The paper's loop, without the box."""
    jacobian = jax.jit(jax.jacrev(lambda x: model.apply(model.params, x[None])[0]))
    original_label = int(model(image[None]).argmax())
    total = np.zeros_like(image)
    while (logits := np.asarray(model((image + 1.02 * total)[None])[0])).argmax() == original_label:
        with jax.default_matmul_precision("highest"):
            gradients = np.asarray(jacobian(image + 1.02 * total))
        planes = [
            (logits[original_label] - logits[k], gradients[k] - gradients[original_label])
            for k in range(10)
            if k != original_label
        ]
        gap, normal = min(planes, key=lambda plane: plane[0] / np.linalg.norm(plane[1]))
        total += (gap + 1e-4) * normal / np.square(normal).sum()
    return 1.02 * total


def test_deepfool_on_lenet_matches_reference_loop(lenet, digits):
    for image in digits[1][:2] / np.float32(255):
        expected = run_reference_deepfool(lenet, image)
        result = deepfool(lenet, image, clip=False).perturbation
        assert np.linalg.norm(result - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("settings", [{}, {"screen": True, "refine": 2}])
def test_deepfool_result_is_independent_of_batch(lenet, digits, settings):
    images = digits[1][:70] / np.float32(255)
    full_batch = minimal_perturbations(lenet, images, **settings)
    last_three = jax.jit(jax.vmap(lambda model, x: deepfool(model, x, **settings), (None, 0)))(
        lenet, images[-3:]
    )
    last_one = deepfool(lenet, images[-1], **settings)
    np.testing.assert_allclose(full_batch.perturbation[-3:], last_three.perturbation, atol=1e-3)
    np.testing.assert_allclose(full_batch.perturbation[-1], last_one.perturbation, atol=1e-3)
    np.testing.assert_array_equal(full_batch.gradients[-3:], last_three.gradients)

    attacked = images + full_batch.perturbation
    assert attacked.min() >= 0 and attacked.max() <= 1
    np.testing.assert_array_equal(full_batch.label, lenet(attacked).argmax(1))
    np.testing.assert_array_equal(full_batch.success, full_batch.label != lenet(images).argmax(1))
    assert full_batch.success.all()


def test_screen_reduces_gradients_and_refine_reduces_norm(lenet, digits):
    def measure_norm_and_gradients(**settings):
        result = minimal_perturbations(lenet, digits[1][:40], **settings)
        return np.linalg.norm(
            result.perturbation.reshape(40, -1), axis=1
        ).mean(), result.gradients.mean()

    exact = measure_norm_and_gradients()
    screened = measure_norm_and_gradients(screen=True)
    refined = measure_norm_and_gradients(refine=3)
    assert screened[0] < 1.03 * exact[0] and screened[1] < exact[1] / 2
    assert refined[0] < 0.97 * exact[0]


def test_deepfool_with_zero_max_steps_fails():
    result = deepfool(make_two_class_model(), CENTER, max_steps=0)
    assert (result.success, result.steps, result.label) == (False, 0, 0)


def test_deepfool_under_shard_map_matches_closed_form():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    rows = jax.P("x")
    kernel = jax.shard_map(
        jax.vmap(deepfool, (None, 0)), mesh=mesh, in_specs=(jax.P(), rows), out_specs=rows
    )
    np.testing.assert_allclose(
        jax.jit(kernel)(make_two_class_model(), CENTER[None]).perturbation.ravel(),
        EXPECTED_PERTURBATION,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x * 255, "divide by 255"),
        (lambda x: x - 2.4, "undo the normalisation"),
        (lambda x: np.moveaxis(x, -1, -3), "NCHW"),
    ],
)
def test_deepfool_rejects_wrong_units_and_layouts(transform, message):
    model = make_random_affine_model(shape=(4, 4, 3))
    images = transform(make_random_images(2, (4, 4, 3)))
    with pytest.raises(InputError, match=message):
        deepfool(model, images[0])
    with pytest.raises(InputError, match=message):
        minimal_perturbations(model, images)
