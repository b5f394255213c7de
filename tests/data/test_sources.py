"""`Reader` on arrays and on user-defined sources: caching, subsets and fingerprints."""

import gc
import hashlib
import weakref
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.helpers import make_random_affine_model, make_random_images, save_image
from uapjax import Ball, InputError, Reader, load_data
from uapjax.data import image_cache
from uapjax.data.labels import sample_balanced_indices
from uapjax.run.labels import resolve_true_classes


class CountingSource:
    """A source with the items `make_item(image, label)`. `reads` counts the reads by index."""

    def __init__(self, images, make_item):
        self.images = images
        self.make_item = make_item
        self.read_counts = Counter()

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        assert type(index) is int
        self.read_counts[index] += 1
        return self.make_item(self.images[index], index % 5)


@given(st.lists(st.integers(0, 4), min_size=2, max_size=40), st.integers(0, 99), st.data())
def test_sample_balanced_indices_is_balanced_and_nested(labels, seed, data):
    labels = np.array(labels)
    image_count = data.draw(st.integers(1, len(labels) - 1))
    indices = sample_balanced_indices(labels, image_count, seed)
    assert len(set(indices)) == image_count
    assert set(indices) < set(sample_balanced_indices(labels, image_count + 1, seed))
    sampled_counts = np.bincount(labels[indices], minlength=5)
    is_exhausted = sampled_counts == np.bincount(labels, minlength=5)
    assert ((sampled_counts >= sampled_counts.max() - 1) | is_exhausted).all()


@pytest.mark.parametrize(
    ("make_item", "has_labels"),
    [
        (lambda image, label: image, False),
        (lambda image, label: (image, label), True),
        (lambda image, label: {"image": image, "label": label}, True),
    ],
)
def test_custom_source_is_read_once_per_call_and_matches_array(make_item, has_labels, monkeypatch):
    monkeypatch.setattr(image_cache, "MAX_MEMORY_BYTES", 500)  # moves the cache to disk
    model = make_random_affine_model()
    images = make_random_images(34)
    attack = uapjax.ProjectedNoise(Ball("linf", 0.1))
    source = CountingSource(images, make_item)
    perturbation = uapjax.craft(model, source, attack)
    assert perturbation.to_bytes() == uapjax.craft(model, images, attack).to_bytes()
    assert set(source.read_counts.values()) == {1}

    result = uapjax.evaluate(model, source, perturbation, check=False)
    assert set(source.read_counts.values()) == {2}
    expected_accuracy = np.mean(result.clean == np.arange(34) % 5) if has_labels else None
    assert result.clean_accuracy == expected_accuracy


def test_reader_converts_torch_dataset_to_channels_last():
    torch = pytest.importorskip("torch")
    model = make_random_affine_model(shape=(4, 4, 3))
    images = make_random_images(5, (4, 4, 3))
    tensors = torch.tensor(images).permute(0, 3, 1, 2)
    reader = Reader(torch.utils.data.TensorDataset(tensors, torch.arange(5)), model)
    np.testing.assert_array_equal(reader.pixels(slice(None)), images)
    assert resolve_true_classes(model, reader, False).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("directory", "load_data"),
        (make_random_images(0), "no images"),
        (make_random_images(1)[0], "one image"),
        ((make_random_images(2), [1]), "1 labels"),
        ((make_random_images(2), np.eye(2)), r"shape \(2,\).*one-hot"),
        ((make_random_images(2), [0.5, 1]), "not 0.5"),
    ],
)
def test_evaluate_with_invalid_data_raises(data, message):
    with pytest.raises(InputError, match=message):
        uapjax.evaluate(make_random_affine_model(), data, np.zeros((4, 4, 1)))


def test_reader_selections_share_decoder_without_reference_cycle():
    gc.disable()
    try:
        source = CountingSource(make_random_images(6), lambda image, label: (image, label))
        reader = Reader(source, make_random_affine_model())
        subset = reader.subset(2)
        decoder_reference = weakref.ref(reader.decoder)
        assert subset.decoder is reader.decoder
        del reader, subset
        assert decoder_reference() is None
    finally:
        gc.enable()


def test_fingerprints_hash_float_pixels_or_file_bytes(tmp_path):
    def compute_hash(data):
        return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")

    images = np.arange(16, dtype=np.uint8).reshape(1, 4, 4, 1)
    model = make_random_affine_model()
    expected = compute_hash((images / np.float32(255)).tobytes())
    assert Reader(images, model).compute_fingerprints().tolist() == [expected]
    expected = compute_hash(save_image(tmp_path / "a.png", images).read_bytes())
    assert Reader(load_data(tmp_path), model).compute_fingerprints().tolist() == [expected]


def test_subset_of_numeric_subdirectories_matches_version_0_1(tmp_path):
    for label in (1, 10, 2):
        for index in range(4):
            save_image(tmp_path / f"{label}/{index}.png", np.zeros((4, 4), np.uint8))
    source = load_data(tmp_path)
    assert source.labels.tolist() == [1] * 4 + [10] * 4 + [2] * 4
    # The sample depends on the order of the classes, which are sorted as strings.
    assert Reader(source, make_random_affine_model()).subset(5, seed=3).indices.tolist() == [
        0,
        1,
        4,
        7,
        9,
    ]
