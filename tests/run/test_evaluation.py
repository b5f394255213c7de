import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.helpers import (
    make_affine_model,
    make_random_affine_model,
    make_random_images,
    make_two_class_model,
    make_two_pixel_images,
    record_compilations,
)
from uapjax import Ball, InputError, Perturbation, evaluate
from uapjax.core import metrics


def test_evaluate_with_known_predictions_returns_exact_rates():
    """Pixels 0 to 2 give the clean class. Pixels 3 to 5 outweigh them once they are perturbed."""
    true_labels = np.array([0, 0, 1, 1, 2, 2])
    clean_labels = [0, 1, 1, 0, 2, 2]
    attacked_labels = [1, 0, 1, 2, 1, 1]
    classifier = uapjax.Classifier.from_function(
        lambda _, x: x[:, 0, :3, 0] + 100 * (x[:, 0, 3:, 0] > 0.6) * x[:, 0, 3:, 0], None, (1, 6, 1)
    )
    pixels = np.hstack([np.eye(3)[clean_labels], 0.5 * np.eye(3)[attacked_labels]])
    images = np.float32(pixels).reshape(6, 1, 6, 1)
    result = evaluate(classifier, (images, true_labels), np.full((1, 6, 1), 0.2), target=1)
    assert result.n == 6
    assert result.fooling_rate == 5 / 6
    assert result.clean_accuracy == 4 / 6
    assert result.attacked_accuracy == 2 / 6
    assert result.fooled_among_correct == 3 / 4
    assert result.targeted_rate == 3 / 4


def test_evaluate_with_delta_below_one_level_has_zero_rounded_rate():
    classifier = make_affine_model([[0, 255], [0, 0]], [0, -100.2])
    image = np.full((1, 1, 2, 1), 100, np.uint8)
    result = evaluate(classifier, image, np.full((1, 2, 1), 0.3 / 255))
    assert result.fooling_rate == 1
    assert result.rounded_fooling_rate == 0


def test_apply_on_uint8_saturates():
    perturbation = Perturbation.of(np.full((1, 2, 1), 10 / 255))
    assert perturbation.apply(np.uint8([[[250], [0]]])).tolist() == [[[255], [10]]]


def test_apply_on_uint8_rounds_into_ball():
    perturbation = Perturbation.of(np.full((1, 2, 1), 2.6 / 255))
    assert perturbation.apply(np.full((1, 1, 2, 1), 100, np.uint8)).max() == 102


@given(st.sampled_from(["linf", "l2", "l1"]), st.floats(0, 0.3), st.integers(0, 100))
def test_levels_stay_in_ball_and_within_one_level_of_delta(norm, radius, seed):
    ball = Ball(norm, radius)
    delta = np.asarray(ball.project(np.random.default_rng(seed).normal(size=(4, 4, 1))))
    levels = Perturbation(delta, ball).levels
    assert ball.measure(levels / 255) <= radius + 1e-6
    assert np.abs(levels - delta * 255).max() < 1


@pytest.mark.parametrize("image_count", [1, 34, 4100])
def test_evaluate_with_padded_batches_counts_each_image_once(image_count):
    classifier = make_random_affine_model()
    images = make_random_images(image_count)
    delta = make_random_images(1, seed=1)[0] - 0.5
    result = evaluate(classifier, images, delta)
    is_changed = classifier(images).argmax(1) != classifier(images + delta).argmax(1)
    assert result.n == image_count
    assert result.fooling_rate == np.mean(is_changed)


def test_evaluate_with_another_norm_compiles_nothing():
    classifier = make_random_affine_model()
    images = make_random_images(34)
    delta = images[0] / 100
    evaluate(classifier, images, Perturbation(delta, Ball("linf", 0.1)))
    with record_compilations() as compilations:
        evaluate(classifier, images, Perturbation(delta, Ball("l2", 0.5)), clip=False)
    assert not compilations


@given(st.integers(1, 500), st.floats(0, 1))
def test_wilson_interval_matches_scipy(trial_count, fraction):
    success_count = round(trial_count * fraction)
    expected = scipy.stats.binomtest(success_count, trial_count).proportion_ci(method="wilson")
    actual = metrics.compute_wilson_interval(success_count / trial_count, trial_count)
    assert actual == pytest.approx(tuple(expected), abs=1e-6)


def test_grouped_statistics_have_one_entry_per_key():
    rows = [{"n": 8, "fooling_rate": 0.25}, {"n": 8, "fooling_rate": 0.25}]
    assert metrics.compute_grouped_statistics(rows, "n") == {
        8: metrics.SummaryStatistics(mean=0.25, sd=0.0, n=2)
    }


def test_evaluate_on_fit_images_counts_overlap_and_warns(caplog):
    classifier = make_random_affine_model()
    images = (make_random_images(30) * 255).astype(np.uint8)
    attack = uapjax.UniversalDeepFool(Ball("linf", 0.2))
    perturbation = uapjax.craft(classifier, images[:20], attack)
    assert evaluate(classifier, images[20:], perturbation).overlap == 0
    assert "overlap" not in caplog.text
    assert evaluate(classifier, images[15:] / 255, perturbation).overlap == 5
    assert "overlap" in caplog.text


def test_evaluate_with_nan_logits_names_image():
    classifier = uapjax.Classifier.from_function(
        lambda _, x: (x[:, 0, :, 0] - 0.3) ** 0.5, None, (1, 2, 1)
    )
    with pytest.raises(InputError, match="image 1"):
        evaluate(
            classifier, make_two_pixel_images((0.9, 0.8), (0.4, 0.35)), np.full((1, 2, 1), -0.1)
        )


def test_evaluate_with_other_delta_size_requires_resize():
    classifier = make_random_affine_model()
    images = make_random_images(50)
    small_delta = np.float32([[0.1, -0.1], [0.2, 0]])[..., None]
    with pytest.raises(InputError, match="resize"):
        evaluate(classifier, images, small_delta)
    expected = evaluate(classifier, images, small_delta.repeat(2, 0).repeat(2, 1))
    assert evaluate(classifier, images, small_delta, resize=True) == expected


@pytest.mark.parametrize(
    "delta", [np.full((1, 2, 1), 10.0), np.full((1, 2, 1), np.nan), np.zeros(2)]
)
def test_evaluate_rejects_invalid_delta(delta):
    with pytest.raises(InputError):
        evaluate(make_two_class_model(), make_two_pixel_images((0.5, 0.5)), delta)


def test_evaluate_matches_target_by_name(tmp_path, caplog):
    weights = np.array([[1, 0, -1], [0, 1, -1]])
    source = make_affine_model(weights, [0, 0, 1], class_names=["one", "two", "three, 3"])
    images = make_two_pixel_images((0.5, 0.4), (0.4, 0.5))
    attack = uapjax.ProjectedNoise(Ball("linf", 0.3), target="three", gradients=16)
    uapjax.craft(source, images, attack, out=tmp_path)
    perturbation = uapjax.load_perturbation(tmp_path)
    victim = make_affine_model(weights[:, ::-1], [1, 0, 0], class_names=["Three", "two", "one"])
    result = evaluate(victim, images, perturbation)
    assert (result.target, result.targeted_rate) == (0, 1)
    assert (
        evaluate(victim.replace(class_names=("x", "y", "z")), images, perturbation).target is None
    )
    assert "no class 'three, 3'" in caplog.text


def test_evaluate_accepts_pytorch_parameter_with_channels_first():
    torch = pytest.importorskip("torch")
    model = make_random_affine_model(shape=(4, 5, 3))
    images = make_random_images(30, (4, 5, 3))
    delta = images[0] - 0.5
    tensor = torch.tensor(delta).permute(2, 0, 1)
    for value in (torch.nn.Parameter(tensor[None]), tensor, tensor.numpy()):
        assert evaluate(model, images, value) == evaluate(model, images, delta)
