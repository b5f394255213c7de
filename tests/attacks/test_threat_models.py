"""Patches, attacks with no data and attacks through transforms, in every interface."""

import csv
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import uapjax
from tests.helpers import (
    make_affine_model,
    make_random_affine_model,
    make_random_images,
    save_image,
)
from uapjax import Ball, DataFree, InputError, Patch, ProjectedNoise, craft, evaluate, fit
from uapjax.core.classes import get_imagenet_names
from uapjax.core.transforms import Brightness, Jpeg

KEY = jax.random.key(0)
SHAPE = (6, 6, 3)
BALL = Ball("linf", 0.1)
IMAGES = make_random_images(24, SHAPE)


def make_color_model():
    """The class is the brightest channel."""
    weights = np.tile(np.eye(3), (36, 1))
    return make_affine_model(
        weights, np.zeros(3), SHAPE, class_names=["red", "green, lime", "blue"]
    )


@pytest.mark.parametrize(
    "attack",
    [
        ProjectedNoise(Patch(2), target="blue", gradients=40),
        ProjectedNoise(BALL, through=[Brightness(0.3), "blur:0.5"], gradients=40),
        DataFree(BALL, gradients=40),
    ],
    ids=["patch", "through", "data-free"],
)
def test_fit_matches_craft_for_every_threat_model(attack):
    images = IMAGES if attack.uses_images else None
    keys = jax.vmap(jax.random.key)(jnp.arange(2))
    fitted = jax.jit(jax.vmap(fit, (0, None, None, None)))(keys, make_color_model(), images, attack)
    np.testing.assert_allclose(
        fitted.delta[1], craft(make_color_model(), images, attack, 1).delta, atol=1e-5
    )


def test_targeted_patch_converges_to_target_color(tmp_path):
    craft(
        make_color_model(),
        IMAGES,
        ProjectedNoise(Patch(3), target="lime", gradients=200),
        out=tmp_path,
    )
    v = uapjax.load_perturbation(tmp_path)
    np.testing.assert_array_equal(v.delta, np.broadcast_to([0, 1, 0], (3, 3, 3)))
    result = evaluate(make_color_model(), make_random_images(50, SHAPE, 1), v)
    assert (v.ball, result.target, result.targeted_rate, result.patch) == (Patch(3), 1, 1, 3)
    assert result.rounded_fooling_rate == result.fooling_rate and "patch of 3" in str(result)


@given(st.integers(0, 2**31), st.sampled_from([1, 3, 5]))
def test_apply_pastes_complete_patch_once_per_image(seed, size):
    v = uapjax.Perturbation(
        np.float32(0.5 + make_random_images(1, (size, size, 3))[0] / 2), Patch(size)
    )
    attacked = v.apply(np.zeros((200, 5, 7, 3), np.uint8), seed)
    corners = set()
    for image in attacked:
        top, left = np.argwhere(image[..., 0]).min(axis=0)
        assert (image[top : top + size, left : left + size] == v.levels).all()
        assert np.count_nonzero(image) == v.delta.size
        corners.add((top, left))
    assert np.ptp(list(corners), axis=0).tolist() == [5 - size, 7 - size]


class Sticker(uapjax.Attack):
    def plan(self, classifier, num_images):
        return uapjax.Plan(4, 1, validate_every=1)

    def init(self, key, classifier):
        return jnp.zeros(self.ball.delta_shape(classifier.input_shape)).at[..., 2].set(1)

    def step(self, key, delta, classifier, batch):
        return delta, {}


def test_custom_patch_attack_is_validated_in_fit_and_craft():
    expected = np.mean(make_color_model()(IMAGES).argmax(axis=1) != 2)
    fitted = fit(KEY, make_color_model(), IMAGES, Sticker(Patch(3)))
    v = craft(make_color_model(), IMAGES, Sticker(Patch(3)))
    np.testing.assert_allclose([*fitted.scores, *v.meta["validation_scores"]], [expected] * 2)


def test_evaluate_and_apply_use_same_patch_positions():
    model = make_random_affine_model(0, SHAPE, 8)
    v = uapjax.Perturbation(IMAGES[0, :3, :3] ** 4, Patch(3))
    result = evaluate(model, IMAGES, v, seed=5)
    np.testing.assert_array_equal(result.attacked, model(v.apply(IMAGES, seed=5)).argmax(axis=1))
    assert not np.array_equal(result.attacked, evaluate(model, IMAGES, v).attacked)


def test_data_free_does_not_read_images():
    class Unreadable:
        __len__ = __getitem__ = None

    attack = DataFree(BALL, gradients=40, target=0)
    without_data = craft(make_color_model(), None, attack)
    with_data = craft(make_color_model(), Unreadable(), attack)
    np.testing.assert_array_equal(without_data.delta, with_data.delta)
    np.testing.assert_array_equal(np.sign(without_data.delta), np.broadcast_to([1, -1, -1], SHAPE))
    assert (
        without_data.meta["num_images"] == 0
        and evaluate(make_color_model(), IMAGES, without_data).overlap == 0
    )


def swap_channels(key, images):
    return images[..., ::-1]


@pytest.mark.parametrize("target", [None, "blue"])
def test_attack_through_custom_function_fools_transformed_images(target):
    reddish = np.clip(IMAGES + np.float32([0.1, 0, 0]), 0, 1)  # blue, once swapped
    images = reddish if target is None else reddish[..., ::-1]
    v = craft(
        make_color_model(),
        images,
        ProjectedNoise(BALL, target=target, through=swap_channels, gradients=80),
    )
    assert (np.sign(v.delta[..., 0]) == (1 if target else -1)).all()
    result = evaluate(make_color_model(), images, v, through=swap_channels)
    assert (result.clean == (0 if target else 2)).all() and result.fooling_rate == 1


def test_evaluate_applies_same_real_transform_to_clean_and_attacked_images():
    model = make_random_affine_model(0, SHAPE, 8)
    delta = IMAGES[0] - 0.5
    jpeg = Jpeg(10)
    result = evaluate(model, IMAGES, delta, through=jpeg)
    for actual, images in ((result.clean, IMAGES), (result.attacked, IMAGES + delta)):
        np.testing.assert_array_equal(actual, model(jpeg.real(None, images)).argmax(axis=1))
    assert evaluate(model, IMAGES, 0 * delta, through="rotate:90+brightness:1").fooling_rate == 0
    in_numpy = evaluate(model, IMAGES, delta, through=lambda key, x: np.asarray(x)[..., ::-1])
    np.testing.assert_array_equal(in_numpy.clean, model(swap_channels(None, IMAGES)).argmax(axis=1))


def test_evaluate_top5_and_per_class_rates_match_numpy():
    model = make_random_affine_model(0, SHAPE, 12)
    images = make_random_images(200, SHAPE)
    delta = 2 * (IMAGES[0] - 0.5)
    clean_top5, attacked_top5 = (
        np.argsort(-model(np.clip(images + v, 0, 1)))[:, :5] for v in (0, delta)
    )
    labels = np.where(np.arange(200) % 4, clean_top5[:, 0], 3)
    clean = clean_top5[:, 0]
    result = evaluate(model, (images, labels), delta, target=7)
    assert (
        0
        < result.top5_fooling_rate
        == np.mean([c not in a for c, a in zip(clean, attacked_top5, strict=True)])
    )
    assert result.top5_targeted_rate == (attacked_top5[clean != 7] == 7).any(axis=1).mean()
    assert result.top5_clean_accuracy == (clean_top5 == labels[:, None]).any(axis=1).mean()
    assert result.per_class == {
        c: (attacked_top5[clean == c, 0] != c).mean() for c in set(clean.tolist())
    }
    destinations = attacked_top5[attacked_top5[:, 0] != clean, 0]
    assert result.destinations == {
        c: (destinations == c).mean() for c in set(destinations.tolist())
    }
    assert evaluate(make_color_model(), images, delta).top5_fooling_rate is None


def test_class_index_resolves_names_and_rejects_unknown_or_ambiguous_names():
    model = make_affine_model(
        np.zeros((2, 1000)), np.arange(1000), class_names=get_imagenet_names()
    )
    actual = [model.resolve_target(name) for name in ("Toaster", "school_bus", "n01443537", "7")]
    assert actual == [859, 779, 1, 7]
    for name, message in (("toastr", "did you mean 'toaster'"), ("maillot", "638 .* and 639")):
        with pytest.raises(InputError, match=message):
            model.resolve_target(name)


@pytest.mark.parametrize(
    ("images", "make_attack", "message"),
    [
        (IMAGES, lambda: ProjectedNoise(Patch(7)), "does not fit"),
        (IMAGES, lambda: uapjax.UniversalDeepFool(Patch(2)), "not Patch"),
        (IMAGES, lambda: ProjectedNoise(BALL, target="cat"), "no class 'cat'"),
        (IMAGES, lambda: ProjectedNoise(BALL, through=Jpeg), r"such as .*Jpeg\(75\)"),
        (IMAGES, lambda: ProjectedNoise(BALL, through=lambda k, x: x[:, 1:]), "input size"),
        (None, lambda: ProjectedNoise(BALL), "needs images"),
    ],
)
def test_craft_with_invalid_settings_raises_specific_message(images, make_attack, message):
    with pytest.raises(InputError, match=message):
        craft(make_color_model(), images, make_attack())


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(f"from {__name__} import make_color_model, swap_channels")
    np.save("fit.npy", IMAGES)
    np.save("test.npy", make_random_images(30, SHAPE, 1))
    return tmp_path


def test_commands_craft_evaluate_and_apply_every_threat_model(cli, working_directory):
    model = ("--model", "mine.py:make_color_model")
    fit_data = ("--data", "fit.npy")
    runs = {
        "patch": (*fit_data, "--patch", 3),
        "free": ("--attack", "data-free", "--eps", 0.1),
        "through": (*fit_data, "--eps", 0.1, "--through", "mine.py:swap_channels+jpeg:90"),
    }
    for run_name, flags in runs.items():
        status, _, err = cli(
            "craft", *model, *flags, "--target", "blue", "--gradients", 200, "--out", run_name
        )
        assert status == 0, err
        through = flags[-2:] if run_name == "through" else ()
        cli_result = cli(
            "evaluate", run_name, *model, "--data", "test.npy", "--json", "--per-class", *through
        )
        result = json.loads(cli_result[1])
        assert result["targeted_rate"] == 1 and result["classes"][2]["share_of_fooled"] == 1
    save_image(working_directory / "black.png", np.zeros(SHAPE, np.uint8))
    assert cli("apply", "patch", "black.png", "--out", "pasted")[0] == 0
    assert np.asarray(Image.open("pasted/black.png")).sum(axis=(0, 1)).tolist() == [0, 0, 9 * 255]
    assert "--data" in cli("craft", *model, "--eps", 0.1, "--out", "x")[2]
    assert "either" in cli("craft", *model, *fit_data, "--eps", 0.1, "--patch", 2, "--out", "x")[2]


def test_sweep_over_threat_models_reports_every_cell(working_directory):
    attacks = [
        {"patch": [2, 3]},
        {"name": "data-free"},
        {"through": ["none", "mine.py:swap_channels"]},
    ]
    config = {
        "model": "mine.py:make_color_model",
        "data": "fit.npy",
        "held_out": "test.npy",
        "eps": 0.1,
    }
    config |= {"attack": attacks, "target": "blue", "gradients": 200}
    outcomes = uapjax.sweep(config, "grid")
    assert [outcome.scores[0]["through"] for outcome in outcomes] == [None] * 4 + ["swap_channels"]
    uapjax.report("grid")
    rows = list(csv.DictReader((working_directory / "grid/report.csv").read_text().splitlines()))
    assert len(rows) == 5 and all(float(row["targeted_rate_mean"]) > 0.9 for row in rows)
    assert [row["eps"] for row in rows if row["norm"] == "patch"] == ["2", "3"]
    untransformed_outcomes = uapjax.sweep(config | {"held_out_through": "none"}, "grid")
    assert untransformed_outcomes[-1].scores[0]["targeted_rate"] == 0
    assert len(uapjax.report("grid").rows) == 6
