"""The audit, on an affine model whose strongest perturbation is known."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uapjax
from tests.helpers import (
    apply_affine,
    make_affine_model,
    make_random_affine_model,
    make_random_images,
)
from uapjax import Ball, Classifier, InputError, Patch, RandomizedClassifier, audit_model
from uapjax.backend.straight_through import StraightThroughApply
from uapjax.research import scores
from uapjax.research.audit import protocol
from uapjax.research.audit.gradient_checks import check_gradient
from uapjax.run import loop
from uapjax.run.checks import compute_input_gradient

SHAPE = (4, 4, 1)
NORMAL = np.random.default_rng(0).normal(size=16)
# Nearly all images are of class 0, so the best perturbation is the sign of the normal.
MODEL = make_affine_model(np.outer(NORMAL, [0, 1]), [0, -0.5 * NORMAL.sum() - 1.0], SHAPE)
BALL = Ball("linf", 0.1)
BEST_DELTA = np.float32(0.1 * np.sign(NORMAL)).reshape(SHAPE)
FIT_IMAGES = make_random_images(300)
TEST_IMAGES = make_random_images(400, seed=1)


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (-gradient,))


def run_in_numpy(function, images, result_type):
    return jax.pure_callback(function, result_type, images, vmap_method="sequential")


DEFENCES = {
    "rounding": lambda f, x: f(jnp.round(255 * x) / 255),
    "oscillation": lambda f, x: f(x + 0.01 * jnp.sin(2000 * x)),
    "input gradient": lambda f, x: f(reverse_gradient(x)),
    "output gradient": lambda f, x: reverse_gradient(f(x)),
    "stop_gradient": lambda f, x: jax.lax.stop_gradient(f(x)),
    "saturation": lambda f, x: 5 * jnp.tanh(1e5 * f(x)),
    "callback": lambda f, x: f(run_in_numpy(np.abs, x, x)),
}


def defend(name):
    def apply(params, images):
        return DEFENCES[name](lambda x: apply_affine(params, x), images)

    return Classifier.from_function(apply, MODEL.params, SHAPE)


def compute_best_rate(model):
    return uapjax.evaluate(model, TEST_IMAGES, BEST_DELTA).fooling_rate


@pytest.mark.parametrize("name", DEFENCES)
def test_check_gradient_reports_each_defence(name):
    assert check_gradient(defend(name), uapjax.Reader(FIT_IMAGES, MODEL)).problem


def test_check_gradient_accepts_lenet(lenet, digits):
    assert check_gradient(lenet, uapjax.Reader(digits[0], lenet)) == (True, None)


@pytest.mark.parametrize("name", DEFENCES)
def test_straight_through_gradient_equals_that_of_undefended_model(name):
    model = defend(name)
    unmasked = model.replace(apply=StraightThroughApply(model.apply))
    actual, _ = compute_input_gradient(unmasked, FIT_IMAGES[:4])
    expected, _ = compute_input_gradient(MODEL, FIT_IMAGES[:4])
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_audit_of_ordinary_model_finds_optimum_and_resumes(tmp_path, monkeypatch):
    labels = np.asarray(MODEL(TEST_IMAGES)).argmax(axis=1)
    result = audit_model(MODEL, FIT_IMAGES, (TEST_IMAGES, labels), BALL, out=tmp_path)

    assert (result.protocol, result.warnings, result.n) == ("standard-1", (), 400)
    assert result.fooling_rate == pytest.approx(compute_best_rate(MODEL), abs=0.02)
    assert result.robust_accuracy == pytest.approx(1 - result.fooling_rate)
    assert result.interval[0] < result.fooling_rate < result.interval[1]
    assert result.perturbation.meta["num_images"] == 240  # the rest are for validation
    assert {row["access"] for row in result.rows} == {
        *("none", "gradient", "straight-through", "outputs")
    }
    assert all(row["gradients"] + row["queries"] > 0 for row in result.rows[1:])
    stored = uapjax.load_perturbation(tmp_path / "perturbation.npz")
    assert uapjax.evaluate(MODEL, TEST_IMAGES, stored).fooling_rate == result.fooling_rate
    assert json.loads((tmp_path / "audit.json").read_text())["fooling_rate"] == result.fooling_rate
    assert f"{result.fooling_rate:.1%}" in str(result) and "<img" in result._repr_html_()

    monkeypatch.setattr(loop, "run_steps", None)  # any further step or evaluation fails
    monkeypatch.setattr(scores, "evaluate", None)
    repeated = audit_model(MODEL, FIT_IMAGES, (TEST_IMAGES, labels), BALL, out=tmp_path)
    assert repeated.to_dict() == result.to_dict()


def test_audit_with_shifted_labels_has_accuracy_of_evaluate(monkeypatch):
    monkeypatch.setattr(protocol, "iterate_trials", lambda *args: ())  # only the random noise
    model = make_random_affine_model(classes=10)
    labels = np.asarray(model(TEST_IMAGES)).argmax(axis=1)
    is_kept = labels < 9  # labels from 1 to 9 may count from 0 or from 1
    test_data = TEST_IMAGES[is_kept], labels[is_kept] + 1
    assert audit_model(model, FIT_IMAGES, test_data, BALL).clean_accuracy == 1


def test_audit_of_model_behind_callback_uses_only_outputs():
    weights, bias = map(np.asarray, MODEL.params)

    def apply(_, images):
        result_type = jax.ShapeDtypeStruct((len(images), 2), jnp.float32)
        return run_in_numpy(
            lambda x: apply_affine((weights, bias), np.asarray(x)), images, result_type
        )

    result = audit_model(
        Classifier.from_function(apply, None, SHAPE), FIT_IMAGES, TEST_IMAGES, BALL
    )
    assert result.fooling_rate > compute_best_rate(MODEL) - 0.05
    assert result.robust_accuracy is None
    assert all(row["gradients"] == 0 for row in result.rows)
    assert "cannot differentiate" in result.warnings[0]


def test_audit_of_wrong_gradient_warns_that_other_attacks_win():
    result = audit_model(defend("input gradient"), FIT_IMAGES, TEST_IMAGES, BALL)
    assert result.fooling_rate > compute_best_rate(MODEL) - 0.02
    assert "finite differences" in result.warnings[0] and "without it" in result.warnings[1]


def add_noise(params, key, images):
    return apply_affine(params, images + 0.05 * jax.random.normal(key, images.shape))


def test_audit_of_random_model_with_patch_averages_over_draws():
    model = RandomizedClassifier.from_function(add_noise, MODEL.params, SHAPE)
    result = audit_model(model, FIT_IMAGES, TEST_IMAGES, Patch(4))
    rates = [
        uapjax.evaluate(model.with_draw(index), TEST_IMAGES, result.perturbation).fooling_rate
        for index in range(result.draws)
    ]
    assert len(set(rates)) > 1 and result.fooling_rate == pytest.approx(np.mean(rates))
    assert result.fooling_rate > 0.9 and result.warnings == ()


def test_randomized_classifier_draws_independent_noise_for_each_image():
    model = RandomizedClassifier.from_function(add_noise, MODEL.params, SHAPE)
    noise = np.asarray(model(TEST_IMAGES) - MODEL(TEST_IMAGES))[:, 1]
    assert noise.std() == pytest.approx(0.05 * np.linalg.norm(NORMAL), rel=0.15)
    np.testing.assert_allclose(model(TEST_IMAGES[5:7]), model(TEST_IMAGES)[5:7], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fit_data": FIT_IMAGES[:5]}, "10 fit images"),
        ({"ball": 0.1}, "ball must be"),
        ({"ball": Patch(5)}, "does not fit"),
        ({"seed": -1}, "seed"),
    ],
)
def test_audit_with_invalid_input_raises_before_any_run(changes, message, tmp_path):
    arguments = {"fit_data": FIT_IMAGES, "test_data": TEST_IMAGES, "ball": BALL} | changes
    with pytest.raises(InputError, match=message):
        audit_model(MODEL, **arguments, out=tmp_path)
    assert not list(tmp_path.iterdir())


def test_audit_command_prints_json(cli, tmp_path):
    np.save(tmp_path / "fit.npy", FIT_IMAGES)
    np.save(tmp_path / "test.npy", TEST_IMAGES)
    (tmp_path / "model.py").write_text(f"from {__name__} import MODEL\nmake = lambda: MODEL\n")
    status, stdout, stderr = cli(
        *("audit", "--model", f"{tmp_path}/model.py:make", "--data", tmp_path / "fit.npy"),
        *("--held-out", tmp_path / "test.npy", "--eps", "0.1", "--out", tmp_path / "out", "--json"),
    )
    assert status == 0, stderr
    assert json.loads(stdout)["fooling_rate"] == pytest.approx(compute_best_rate(MODEL), abs=0.02)


def test_craft_warns_only_if_result_is_near_random_noise(caplog):
    attack = uapjax.ProjectedNoise(BALL, gradients=200)
    uapjax.craft(MODEL, FIT_IMAGES, attack)
    assert "audit" not in caplog.text
    uapjax.craft(defend("input gradient"), FIT_IMAGES, attack)
    assert "uapjax audit" in caplog.text


def test_gradient_free_attacks_model_with_zero_gradient():
    model = defend("rounding")
    with pytest.raises(InputError, match="audit"):
        uapjax.craft(model, FIT_IMAGES, uapjax.ProjectedNoise(BALL))
    result = uapjax.craft(model, FIT_IMAGES, uapjax.GradientFree(BALL, queries=6400))
    assert (result.meta["gradients"], result.meta["queries"]) == (0, pytest.approx(6400, rel=0.1))
    np.testing.assert_array_equal(
        np.sign(result.delta.ravel())[abs(NORMAL) > 0.5], np.sign(NORMAL)[abs(NORMAL) > 0.5]
    )
