"""Ensembles of encoders, and of classifiers with different class orders."""

import numpy as np
import pytest

from tests.helpers import make_affine_model
from uapjax import Encoder, InputError, ensemble


def make_linear_encoder(matrix):
    return Encoder.from_function(lambda w, x: x.reshape(len(x), -1) @ w, matrix, (1, 2, 1))


@pytest.fixture
def encoder_ensemble():
    return ensemble([make_linear_encoder(np.eye(2)), make_linear_encoder(np.full((2, 3), 7.0))])


def test_encoder_ensemble_cosine_is_mean_of_member_cosines(encoder_ensemble):
    embeddings = encoder_ensemble(np.eye(2, dtype=np.float32).reshape(2, 1, 2, 1))
    assert isinstance(encoder_ensemble, Encoder)
    assert embeddings[0] @ embeddings[1] == pytest.approx((0 + 1) / 2)


def test_ensemble_rejects_mix_of_classifier_and_encoder(lenet, encoder_ensemble):
    with pytest.raises(InputError, match="mix"):
        ensemble([lenet, encoder_ensemble])


def test_ensemble_matches_classes_by_name():
    first = make_affine_model(np.zeros((2, 3)), [2, 4, 6], class_names=["cat", "dog", "hen"])
    second = make_affine_model(np.zeros((2, 3)), [40, 60, 20], class_names=["Dog", "hen", "cat"])
    assert ensemble([first, second])(np.zeros((1, 1, 2, 1))).tolist() == [[11, 22, 33]]
    with pytest.raises(InputError, match="different class_names"):
        ensemble([first, second.replace(class_names=("dog", "owl", "cat"))])
