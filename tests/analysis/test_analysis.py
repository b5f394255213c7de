"""The functions of `uapjax.analysis`, on affine models and matrices with known answers."""

import numpy as np
import pytest

import uapjax
from tests.helpers import make_random_affine_model, make_random_images
from uapjax import analysis


@pytest.mark.parametrize("shape", [(50, 120), (120, 30)])
def test_spectrum_of_blocks_matches_dense_svd(shape):
    matrix = np.float32(np.random.default_rng(0).normal(size=shape) * 0.95 ** np.arange(shape[1]))
    blocks = np.split(matrix, [7, 7, 20, 33])  # the second block is empty
    _, expected_values, expected_directions = np.linalg.svd(matrix, full_matrices=False)
    expected_directions = expected_directions[:5]

    actual = analysis.spectrum(blocks, rank=5, panel_bytes=5000)

    np.testing.assert_allclose(actual.values, expected_values, atol=1e-3)
    cosines = np.abs(actual.directions @ expected_directions.T)
    np.testing.assert_allclose(cosines, np.eye(5), atol=1e-3)
    sample = analysis.sample_subspace(actual.directions, 3.0)
    assert np.linalg.norm(expected_directions @ sample) == pytest.approx(3, rel=1e-3)


def test_spectrum_without_rows_raises():
    with pytest.raises(uapjax.InputError, match="no rows"):
        analysis.spectrum([np.zeros((0, 3), np.float32)])


def test_boundary_normals_of_affine_model_span_its_class_differences(tmp_path):
    model = make_random_affine_model(classes=4)
    normals = analysis.boundary_normals(model, make_random_images(300), tmp_path, clip=False)
    spectrum = analysis.spectrum(normals, rank=10)
    assert len(spectrum.directions) == 3
    assert np.square(spectrum.values).sum() == pytest.approx(300, rel=1e-4)


def test_boundary_normals_on_repeated_call_reads_stored_blocks(tmp_path, monkeypatch):
    model = make_random_affine_model(classes=4)
    images = make_random_images(300)
    expected = analysis.boundary_normals(model, images, tmp_path, clip=False)[1]
    monkeypatch.setattr(analysis.normals, "minimal_perturbations", None)
    actual = analysis.boundary_normals(model, images, tmp_path, clip=False)[1]
    np.testing.assert_array_equal(actual, expected)


def test_random_unit_rows_have_marchenko_pastur_singular_values():
    values = analysis.spectrum(analysis.random_unit_rows(300, 4800)).values
    assert (values[-1], values[0]) == pytest.approx((0.75, 1.25), abs=0.02)


def test_transfer_matrix_has_fooling_rate_of_each_perturbation_and_model():
    models = [make_random_affine_model(0), make_random_affine_model(1)]
    images = make_random_images(60)
    deltas = list(make_random_images(3, seed=2) - 0.5)
    expected = [
        [np.mean(model(images).argmax(1) != model(images + delta).argmax(1)) for model in models]
        for delta in deltas
    ]
    actual = analysis.transfer_matrix(deltas, models, images)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_baseline_directions_of_two_class_affine_model_match_closed_forms():
    model = make_random_affine_model(classes=2)
    images = make_random_images(20)
    normal = np.diff(model.params[0]).ravel()

    directions = analysis.baseline_directions(model, images)

    np.testing.assert_allclose(directions["data mean"][0], images.mean(0), atol=1e-6)
    expected_sum = uapjax.minimal_perturbations(model, images).perturbation.sum(0)
    np.testing.assert_allclose(directions["sum of DeepFool"][0], expected_sum, atol=1e-6)
    single_perturbation = directions["one image, DeepFool"][0]
    cosines = analysis.cosine_matrix([single_perturbation.ravel(), normal])
    assert cosines[0, 1] == pytest.approx(1, abs=1e-4)
    np.testing.assert_array_equal(directions["one image, FGSM"][0], np.sign(single_perturbation))


def test_rates_by_norm_along_boundary_normal_fools_one_class():
    model = make_random_affine_model(classes=2)
    images = make_random_images(20)
    normal = np.diff(model.params[0]).ravel()
    rates = analysis.rates_by_norm(model, images, [normal], [0, 2])
    assert rates.tolist() == [[0, np.mean(model(images).argmax(1) == 0)]]


@pytest.mark.parametrize(
    ("among_fooled", "expected"),
    [(False, [(0, 2, 3, 2 / 3), (3, 2, 1, 1)]), (True, [(0, 2, 2, 1), (3, 2, 1, 1)])],
)
def test_label_graph_has_edge_only_for_strict_majority(among_fooled, expected):
    clean = np.array([0, 0, 0, 1, 1, 2, 2, 3])
    attacked = np.array([2, 2, 0, 2, 3, 2, 2, 2])
    assert analysis.label_graph(clean, attacked, among_fooled) == expected
