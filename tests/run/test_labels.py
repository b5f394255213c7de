import functools
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from tests.helpers import save_image
from uapjax import Classifier, InputError, Reader, load_data
from uapjax.backend import hosts
from uapjax.core.classes import _load_imagenet_classes, get_imagenet_names, resolve_class_names
from uapjax.core.encoder import Encoder
from uapjax.run.labels import check_accuracy, resolve_true_classes

SHAPE = (1, 2, 1)
WORDNET_IDS = list(_load_imagenet_classes())
IMAGENET_LABELS = np.arange(7, 1000, 25)  # 40 of ImageNet's classes


def compute_distance_logits(class_values, images):
    encoded_values = images.reshape(-1, 2) * 255 @ jnp.array([256.0, 1])
    return -jnp.abs(encoded_values[:, None] - class_values)


@functools.cache
def make_model(class_count, class_names=None):
    """Return a model that predicts the 16-bit integer that an image's two bytes encode."""
    class_values = np.arange(class_count, dtype="f4")
    return Classifier.from_function(
        compute_distance_logits, class_values, SHAPE, class_names=class_names
    )


def encode_images(predictions):
    """Return images for which `make_model` gives `predictions`."""
    return np.stack(np.divmod(predictions, 256), 1).astype(np.uint8).reshape(-1, *SHAPE)


def list_classes(classifier, data, check=True):
    classes = resolve_true_classes(classifier, Reader(data, classifier), check)
    return None if classes is None else classes.tolist()


class CountingSource:
    def __init__(self, items, **attributes):
        self.items = items
        self.read_count = 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.read_count += 1
        return self.items[index]


@pytest.mark.parametrize("run_check", [resolve_true_classes, check_accuracy])
@pytest.mark.parametrize(
    ("image_count", "correct_count", "should_raise"),
    # 0.36⁵ is over 0.005, and 0.36⁶ under it.
    [(20, 2, True), (20, 3, True), (20, 4, False), (5, 0, False), (6, 0, True), (300, 0, True)],
)
def test_accuracy_check_raises_at_chance_level(run_check, image_count, correct_count, should_raise):
    labels = np.arange(image_count) % 10
    predictions = np.where(np.arange(image_count) < correct_count, labels, (labels + 5) % 10)
    classifier = make_model(10)
    reader = Reader((encode_images(predictions), labels), classifier)
    if should_raise:
        with pytest.raises(InputError, match=r"about chance.*--no-check \(check=False\)"):
            run_check(classifier, reader)
    else:
        run_check(classifier, reader)
    assert (resolve_true_classes(classifier, reader, check=False) == labels).all()


@pytest.mark.parametrize(
    ("class_count", "expected", "offset", "check", "warning"),
    [
        (10, np.arange(20) % 10, 1, False, "count from 1"),  # inferred from the range
        (10, np.arange(20) % 9, 1, True, "count from 1"),  # inferred from the predictions
        (1000, IMAGENET_LABELS, 1, True, "count from 1"),
        (1000, IMAGENET_LABELS, 0, True, ""),
        (1001, np.array([1, 500]), -1, False, "background"),
        (1001, IMAGENET_LABELS, -1, True, "background"),
        (1001, IMAGENET_LABELS, 0, True, ""),
    ],
)
def test_true_classes_corrects_certain_offset(
    class_count, expected, offset, check, warning, caplog
):
    classifier = make_model(class_count)
    data = (encode_images(expected), expected + offset)
    assert list_classes(classifier, data, check) == expected.tolist()
    if warning:
        assert warning in caplog.text
    else:
        assert not caplog.text
    check_accuracy(classifier, Reader(data, classifier))


@pytest.mark.parametrize(
    ("class_count", "predictions", "offset", "message"),
    [
        (1000, [5, 300], 1, "shift of -1"),
        (1001, [5, 300], -1, r"shift of \+1"),
        (10, [3] * 20, 1, "from 1"),
    ],
)
def test_true_classes_raises_on_ambiguous_offset(class_count, predictions, offset, message):
    data = (encode_images(predictions), np.add(predictions, offset))
    with pytest.raises(InputError, match=message):
        list_classes(make_model(class_count), data)


def test_true_classes_raises_if_predictions_contradict_label_range():
    digits = np.arange(20) % 10
    labels = np.where(digits, digits, 10)  # SVHN gives the digit 0 the label 10
    with pytest.raises(InputError, match="if the labels count from 1"):
        list_classes(make_model(10), (encode_images(digits), labels))


def test_true_classes_of_selection_use_offset_of_full_dataset():
    reader = Reader((encode_images(np.arange(10)), np.arange(1, 11)), make_model(10))
    assert resolve_true_classes(make_model(10), reader.select([2, 3]), check=False).tolist() == [
        2,
        3,
    ]


def test_true_classes_of_nips_2017_table_fit_1000_and_1001_classes(tmp_path):
    lines = ["ImageId,URL,x1,y1,x2,y2,TrueLabel,TargetClass"]
    for label, image in zip(IMAGENET_LABELS, encode_images(IMAGENET_LABELS), strict=True):
        Image.fromarray(image[..., 0]).save(tmp_path / f"{label:016x}.png")
        lines.append(f"{label:016x},https://example.org/1.jpg,0,0,1,1,{label + 1},779")
    table_path = tmp_path / "images.csv"
    table_path.write_text("\n".join(lines))
    data = load_data(tmp_path, labels=table_path)
    assert list_classes(make_model(1000), data) == IMAGENET_LABELS.tolist()
    assert list_classes(make_model(1001), data, check=False) == (IMAGENET_LABELS + 1).tolist()


def test_true_classes_of_wordnet_ids_skip_background_class():
    assert resolve_class_names([], 1001) == ("background", *get_imagenet_names())
    data = (encode_images([1, 135, 518]), np.array(["n01440764", "n02012849", "n03126707"]))
    assert list_classes(make_model(1001), data, check=False) == [1, 135, 518]


@pytest.mark.parametrize("labels", [[1, 5], [0, 4]], ids=["names", "indices"])
def test_true_classes_with_numeric_class_names_accept_names_or_indices(labels):
    classifier = make_model(26, tuple(map(str, range(1, 27))))
    assert list_classes(classifier, (encode_images([0, 4]), labels), check=False) == [0, 4]


def test_true_classes_with_labels_attribute_read_one_item():
    labels = np.arange(100) % 10
    source = CountingSource(encode_images(labels), labels=labels)
    reader = Reader(source, make_model(10)).subset(10)
    assert sorted(resolve_true_classes(make_model(10), reader, check=False)) == list(range(10))
    assert source.read_count == 1


def test_true_classes_prefer_item_labels_to_conflicting_attribute():
    items = list(zip(encode_images([4, 2]), [4, 2], strict=True))
    source = CountingSource(items, labels=[0, 1], classes=["a", "b"])
    assert list_classes(make_model(10), source, check=False) == [4, 2]


def test_true_classes_follow_torchvision_subsets_and_target_transforms(tmp_path):
    datasets = pytest.importorskip("torchvision.datasets")
    torch = pytest.importorskip("torch")
    for label in IMAGENET_LABELS:
        save_image(tmp_path / WORDNET_IDS[label] / "a.png", np.zeros((2, 2), np.uint8))
    list_imagenet_classes = functools.partial(list_classes, make_model(1000), check=False)
    dataset = datasets.ImageFolder(tmp_path)
    assert list_imagenet_classes(dataset) == IMAGENET_LABELS.tolist()
    assert list_classes(make_model(40), dataset, check=False) == list(range(40))
    subset = torch.utils.data.Subset(torch.utils.data.Subset(dataset, range(10, 40)), [5, 0])
    assert list_imagenet_classes(subset) == IMAGENET_LABELS[[15, 10]].tolist()
    assert list_imagenet_classes(subset + subset) == IMAGENET_LABELS[[15, 10, 15, 10]].tolist()
    mapped = datasets.ImageFolder(tmp_path, target_transform=IMAGENET_LABELS.__getitem__)
    assert list_imagenet_classes(mapped) == IMAGENET_LABELS.tolist()


@pytest.mark.parametrize(
    ("class_names", "expected"),
    [
        (None, [0, 2]),
        (("Dog", "cat", "airplane"), [2, 0]),
        (("plane", "cat", "dog"), [0, 2]),
        (("plane", "dog", "cat"), None),
    ],
)
@pytest.mark.parametrize(
    ("image_key", "label_key"),
    [("img", "label"), ("image", "labels"), ("pixel_values", "fine_label")],
)
def test_true_classes_match_hugging_face_names(class_names, expected, image_key, label_key, caplog):
    image = np.zeros((1, 1, 2), "f4") if image_key == "pixel_values" else Image.new("L", (2, 1))
    features = {image_key: None, label_key: SimpleNamespace(names=["airplane", "cat", "dog"])}
    items = [{image_key: image, label_key: label} for label in (0, 2)]
    source = CountingSource(items, features=features)
    assert list_classes(make_model(3, class_names), source, check=False) == expected
    assert ("no accuracy" in caplog.text) == (expected is None)
    assert Reader(source, make_model(3)).pixels([0]).shape == (1, *SHAPE)


@pytest.mark.parametrize(
    ("make_items", "message"),
    [
        (lambda image: [{"image": image, "truth": 1}], "'truth'"),
        (lambda image: [(image, None), (image, 1)], "1 of 2 images have no label"),
        (lambda image: [(image, 0), (image, 10)], "label 10"),
        (lambda image: [(image, "cat")], "class_names"),
    ],
)
def test_true_classes_with_unusable_labels_warn_and_return_none(make_items, message, caplog):
    assert list_classes(make_model(10), make_items(encode_images([0])[0])) is None
    assert "no accuracy" in caplog.text
    assert message in caplog.text


def test_true_classes_and_check_accuracy_skip_encoder():
    encoder = Encoder.from_function(compute_distance_logits, np.arange(10.0), SHAPE)
    reader = Reader((encode_images([0] * 20), [5] * 20), encoder)
    assert resolve_true_classes(encoder, reader) is None
    assert check_accuracy(encoder, reader) is None


def test_true_classes_on_host_with_empty_shard_gather_remote_labels(monkeypatch):
    monkeypatch.setattr(hosts, "map_rows", lambda function, count: [*function(np.arange(0)), 7])
    items = [(encode_images([0])[0], np.int64(7))]
    assert list_classes(make_model(10), items, check=False) == [7]
