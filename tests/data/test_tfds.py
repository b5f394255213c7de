import importlib.util
import json
import sys
from types import SimpleNamespace

import fsspec
import numpy as np
import pytest

from tests.helpers import make_affine_model, start_process, wait_for_process
from uapjax import InputError, Reader, load_data
from uapjax.data.load import load_digits
from uapjax.data.tfrecord import TFRecordReader
from uapjax.run.labels import resolve_true_classes

pytestmark = pytest.mark.xdist_group("tfds")
# The records "first" and "second", as TensorFlow writes them.
SHARD = bytes.fromhex(
    "0500000000000000eab2043e666972737455ff23e506000000000000007369d5377365636f6e64d3e0d3ca"
)


@pytest.fixture(scope="module")
def tfds_root(tmp_path_factory):
    """A directory with the TFDS data directories `array_record` and `tfrecord`."""
    if not all(map(importlib.util.find_spec, ("tensorflow", "tensorflow_datasets"))):
        pytest.skip("needs the tfds-prepare extra")
    root = tmp_path_factory.mktemp("tfds")
    wait_for_process(start_process("-m", "tests.data.prepare_tfds", root))
    return root


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_tfds_mnist_loads_without_tensorflow_or_new_files(tfds_root, lenet, file_format):
    def read_examples(split=None, held_out=False):
        source = load_data("tfds:mnist", split, data_dir=tfds_root / file_format, held_out=held_out)
        reader = Reader(source, lenet)
        images = map(bytes, reader.pixels(slice(None)))
        return list(zip(images, resolve_true_classes(lenet, reader), strict=True))

    original_paths = set(tfds_root.rglob("*"))
    images, labels = load_digits("test")
    expected = sorted(zip(map(bytes, images[:40]), labels[:40], strict=True))
    assert sorted(read_examples(held_out=True)) == expected
    expected = read_examples()[15:45] + read_examples("test")[:2]
    assert read_examples("train[15:45]+test[:2]") == expected
    with pytest.raises(InputError, match="it has"):
        read_examples("validation")
    assert set(tfds_root.rglob("*")) == original_paths
    assert "tensorflow" not in sys.modules


def test_tfds_imagenet_labels_map_to_standard_class_indices(tfds_root):
    model = make_affine_model(np.zeros((48, 1000)), np.zeros(1000), (4, 4, 3))
    source = load_data("tfds:imagenet2012", data_dir=tfds_root / "tfrecord", held_out=True)
    reader = Reader(source, model)
    brightness_order = reader.pixels(slice(None)).mean(axis=(1, 2, 3)).argsort()
    first_validation_labels = [65, 970, 230]
    assert resolve_true_classes(model, reader)[brightness_order].tolist() == first_validation_labels


def test_craft_and_evaluate_commands_accept_tfds(tfds_root, cli, tmp_path):
    flags = ("--model", "lenet", "--data", "tfds:mnist", "--data-dir", tfds_root / "array_record")
    assert cli("craft", *flags, "--eps", 0.3, "--gradients", 1000, "--out", tmp_path)[0] == 0
    result = json.loads(cli("evaluate", tmp_path, *flags, "--json")[1])
    assert result["n"] == 40
    assert result["clean_accuracy"] > 0.85
    assert result["fooling_rate"] > 0.3


@pytest.mark.usefixtures("tfds_root")
def test_unprepared_dataset_without_tensorflow_raises_with_extra_name(tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec

    def find_spec_without_tensorflow(name, *args):
        return None if name == "tensorflow" else find_spec(name, *args)

    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    monkeypatch.setattr(importlib.util, "find_spec", find_spec_without_tensorflow)
    with pytest.raises(InputError, match="tfds-prepare"):
        load_data("tfds:mnist", data_dir=tmp_path)


def test_labels_of_selection_read_each_selected_record_once(tfds_root, lenet, monkeypatch):
    read_indices = []
    get_record = TFRecordReader.__getitem__

    def get_and_log_record(self, index):
        read_indices.append(index)
        return get_record(self, index)

    monkeypatch.setattr(TFRecordReader, "__getitem__", get_and_log_record)
    reader = Reader(load_data("tfds:mnist", data_dir=tfds_root / "tfrecord"), lenet)
    reader.pixels([3])
    labels = resolve_true_classes(lenet, reader.select([3, 41, 7]), check=False)
    assert read_indices == [3, 41, 7]
    assert reader.source.labels[[3, 41, 7]].tolist() == labels.tolist()


def test_tfrecord_reader_supports_s3_cat_file_signature(tmp_path, monkeypatch):
    pytest.importorskip("google_crc32c")
    local = fsspec.filesystem("file")

    def cat_file(path, version_id=None, start=None, end=None):
        return local.cat_file(path, start, end)

    fake_s3 = SimpleNamespace(cat_file=cat_file, size=local.size, open=local.open)
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url: (fake_s3, url))
    (tmp_path / "shard").write_bytes(SHARD)
    reader = TFRecordReader([SimpleNamespace(filename=tmp_path / "shard", skip=0, take=2)])
    assert [reader[0], reader[1]] == [b"first", b"second"]


def test_tfrecord_reader_rejects_every_flipped_bit(tmp_path):
    pytest.importorskip("google_crc32c")
    for index in range(len(SHARD)):
        content = bytearray(SHARD)
        content[index] ^= 2
        (tmp_path / "shard").write_bytes(content)
        reader = TFRecordReader([SimpleNamespace(filename=tmp_path / "shard", skip=0, take=2)])
        with pytest.raises(InputError, match="checksum"):
            reader[0] + reader[1]
