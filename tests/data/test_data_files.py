"""`load_data` on array data sets: NumPy, CIFAR, SVHN, CSV, PyTorch and idx files."""

import gzip
import io
import pickle
import tarfile

import numpy as np
import pytest
from scipy.io import savemat

from tests.data.helpers import CreatesDirectory, encode_idx
from tests.helpers import save_image
from uapjax import InputError, load_data

RGB_IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), np.uint8)
GREY_IMAGES = RGB_IMAGES[:, :28, :28, :1]
FLAT_IMAGES = GREY_IMAGES.reshape(6, -1)
LABELS = np.array([3, 0, 9, 1, 1, 7])
TRAIN = slice(4)
TEST = slice(4, None)
SPLITS = {"train": TRAIN, "test": TEST}
PIXEL_COLUMNS = [f"pixel{index}" for index in range(784)]
GRID_COLUMNS = [f"{row}x{column}" for row in range(1, 29) for column in range(1, 29)]


def assert_source_equal(source, images, rows=slice(None), labels=LABELS):
    assert source.images.dtype == np.uint8
    assert np.array_equal(source.images, images[rows])
    if labels is None:
        assert source.labels is None
    else:
        assert np.array_equal(source.labels, labels[rows])


def assert_has_train_and_test_splits(path, images):
    assert_source_equal(load_data(path), images, TRAIN)
    assert_source_equal(load_data(path, held_out=True), images, TEST)
    assert_source_equal(load_data(path, "test"), images, TEST)
    assert_source_equal(load_data(path, "train", held_out=True), images, TRAIN)
    with pytest.raises(InputError, match="it has test, train"):
        load_data(path, "extra")


@pytest.mark.parametrize("keys", ["x_{} y_{}", "X_{} Y_{}", "{}_images {}_labels", "{}X {}Y"])
def test_npz_with_split_names_in_keys_has_both_splits(tmp_path, keys):
    arrays = {}
    for split, rows in SPLITS.items():
        image_key, label_key = keys.format(split, split).split()
        arrays |= {image_key: GREY_IMAGES[rows, ..., 0], label_key: LABELS[rows, None]}
    np.savez(tmp_path / "mnist.npz", **arrays)
    assert_has_train_and_test_splits(tmp_path / "mnist.npz", GREY_IMAGES)
    assert_has_train_and_test_splits(tmp_path, GREY_IMAGES)


def test_npz_with_flat_images_and_one_hot_labels_is_converted(tmp_path):
    np.savez(tmp_path / "a.npz", FLAT_IMAGES.astype(int), np.eye(10)[LABELS])
    assert_source_equal(load_data(tmp_path / "a.npz"), GREY_IMAGES)


def test_npz_with_unknown_label_key_warns(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", images=GREY_IMAGES, truth=LABELS)
    assert_source_equal(load_data(tmp_path / "a.npz"), GREY_IMAGES, labels=None)
    assert "no accuracy" in caplog.text
    assert "truth" in caplog.text


def test_directory_with_numpy_file_per_split_has_both_splits(tmp_path):
    (tmp_path / "npz/weights").mkdir(parents=True)
    (tmp_path / "npy").mkdir()
    for split, rows in SPLITS.items():
        np.savez(tmp_path / f"npz/{split}.npz", images=RGB_IMAGES[rows], labels=LABELS[rows])
        np.save(tmp_path / f"npy/x_{split}.npy", RGB_IMAGES[rows])
        np.save(tmp_path / f"npy/y_{split}.npy", LABELS[rows])
    save_image(tmp_path / "npz/preview.png", RGB_IMAGES[0])
    assert_has_train_and_test_splits(tmp_path / "npz", RGB_IMAGES)
    assert_has_train_and_test_splits(tmp_path / "npy", RGB_IMAGES)
    with pytest.raises(InputError, match="several data sets"):
        load_data(tmp_path, "test")


def encode_python2_pickle(arrays):
    """Pickle as Python 2 did for CIFAR: with byte strings, and with the module `numpy.core`."""

    def save_byte_string(pickler, data):
        pickler.write(pickle.BINSTRING + len(data).to_bytes(4, "little") + data)

    class Python2Pickler(pickle._Pickler):
        dispatch = pickle._Pickler.dispatch | {bytes: save_byte_string}

    stream = io.BytesIO()
    Python2Pickler(stream, 2).dump({key.encode(): value for key, value in arrays.items()})
    return stream.getvalue().replace(b"numpy._core", b"numpy.core")


def write_cifar(directory, file_format, class_names):
    directory.mkdir(parents=True)
    is_cifar100 = len(class_names) == 100
    prefix = "fine_" if is_cifar100 else ""
    cifar10_batches = {"data_batch_1": slice(2), "data_batch_2": slice(2, 4), "test_batch": TEST}
    for name, rows in (SPLITS if is_cifar100 else cifar10_batches).items():
        pixels = RGB_IMAGES[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
        labels = LABELS[rows]
        if file_format == "binary":
            coarse_labels = [np.full_like(labels, 19)] if is_cifar100 else []
            records = np.column_stack([*coarse_labels, labels, pixels])
            records.astype(np.uint8).tofile(directory / f"{name}.bin")
        elif file_format == "python":
            batch = {"data": pixels, f"{prefix}labels": labels.tolist()}
            (directory / name).write_bytes(encode_python2_pickle(batch))
        else:
            savemat(directory / f"{name}.mat", {"data": pixels, f"{prefix}labels": labels[:, None]})

    metadata_name = "meta" if is_cifar100 else "batches.meta"
    if file_format == "binary":
        filename = "fine_label_names.txt" if is_cifar100 else "batches.meta.txt"
        (directory / filename).write_text("\n".join(class_names) + "\n\n")
    elif file_format == "python":
        metadata = {f"{prefix}label_names": [name.encode() for name in class_names]}
        (directory / metadata_name).write_bytes(encode_python2_pickle(metadata))
    else:
        metadata = {f"{prefix}label_names": np.array(class_names, object)[:, None]}
        savemat(directory / f"{metadata_name}.mat", metadata)


@pytest.mark.parametrize("class_count", [10, 100])
@pytest.mark.parametrize("file_format", ["binary", "python", "matlab"])
def test_cifar_loads_from_batch_directory_and_archive(tmp_path, file_format, class_count):
    class_names = [f"class_{index}" for index in range(class_count)]
    directory = tmp_path / "cifar-batches"
    write_cifar(directory, file_format, class_names)
    archive_path = tmp_path / "cifar.tar.gz"
    with tarfile.open(archive_path, "w:gz") as archive:
        archive.add(directory, directory.name)
    (batch_path,) = directory.glob("test*")
    assert_source_equal(load_data(batch_path), RGB_IMAGES, TEST)
    for path in (directory, tmp_path, archive_path):
        assert_has_train_and_test_splits(path, RGB_IMAGES)
        assert load_data(path).classes == load_data(batch_path).classes == class_names

    batch_path.write_bytes(batch_path.read_bytes()[:-20])
    with pytest.raises(InputError, match=batch_path.name):
        load_data(directory, "test")


def test_cifar_batch_with_callable_raises_without_calling_it(tmp_path):
    batch = {"data": CreatesDirectory(tmp_path / "created")}
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(batch))
    for path in (tmp_path, tmp_path / "data_batch_1"):
        with pytest.raises(InputError, match="could run code"):
            load_data(path)
    assert not (tmp_path / "created").exists()


def test_svhn_is_transposed_and_label_10_becomes_0(tmp_path):
    for split, rows in SPLITS.items():
        images = np.moveaxis(RGB_IMAGES[rows], 0, 3)
        labels = np.where(LABELS == 0, 10, LABELS)[rows, None]
        savemat(tmp_path / f"{split}_32x32.mat", {"X": images, "y": labels})
    assert_has_train_and_test_splits(tmp_path, RGB_IMAGES)
    assert_source_equal(load_data(tmp_path / "test_32x32.mat", "test"), RGB_IMAGES, TEST)


def write_table(path, header, *columns, delimiter=",", cell_format="%d"):
    table = np.column_stack(columns)
    np.savetxt(path, table, cell_format, delimiter, header=delimiter.join(header), comments="")
    return path


@pytest.mark.parametrize(
    ("header", "columns", "expected_labels"),
    [
        (["label", *PIXEL_COLUMNS], [LABELS, FLAT_IMAGES], LABELS),
        ([], [LABELS, FLAT_IMAGES], LABELS),
        (PIXEL_COLUMNS, [FLAT_IMAGES], None),
        ([], [FLAT_IMAGES], None),
        (["id", *PIXEL_COLUMNS], [range(6), FLAT_IMAGES], None),
        (["", *PIXEL_COLUMNS[::-1], "class"], [range(6), FLAT_IMAGES[:, ::-1], LABELS], LABELS),
        (["label", *GRID_COLUMNS], [LABELS, FLAT_IMAGES], LABELS),
        (["", *map(str, range(785))], [range(6), LABELS, FLAT_IMAGES], LABELS),
    ],
)
@pytest.mark.parametrize("delimiter", ",;")
def test_pixel_table_columns_are_inferred(tmp_path, header, columns, expected_labels, delimiter):
    path = write_table(tmp_path / "a.csv", header, *columns, delimiter=delimiter)
    assert_source_equal(load_data(path), GREY_IMAGES, labels=expected_labels)


def test_pixel_table_without_header_finds_labels_in_last_column(tmp_path):
    images = GREY_IMAGES.copy()
    images[:, 0, 0] = 0
    path = write_table(tmp_path / "a.csv", [], images.reshape(6, -1), LABELS)
    assert_source_equal(load_data(path), images)


@pytest.mark.parametrize(("header", "line_number"), [([], 1), (["label", *PIXEL_COLUMNS], 2)])
def test_pixel_table_with_invalid_label_raises_with_line_number(tmp_path, header, line_number):
    path = write_table(tmp_path / "a.csv", header, ["n/a", 1, 2], FLAT_IMAGES[:3], cell_format="%s")
    with pytest.raises(InputError, match=f"line {line_number}: 'n/a'"):
        load_data(path)


def test_directory_with_pixel_table_per_split_ignores_other_tables(tmp_path):
    for split, rows in SPLITS.items():
        write_table(tmp_path / f"mnist_{split}.csv", [], LABELS[rows], FLAT_IMAGES[rows])
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0")
    assert_has_train_and_test_splits(tmp_path, GREY_IMAGES)
    with pytest.raises(InputError, match="--labels"):
        load_data(tmp_path / "sample_submission.csv")


def test_truncated_pixel_table_raises_with_line_number(tmp_path):
    path = write_table(tmp_path / "a.csv", [], LABELS[TEST], FLAT_IMAGES[TEST])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="line 2"):
        load_data(path)


def test_torch_pair_dict_and_tensor_load_as_channels_last(tmp_path):
    torch = pytest.importorskip("torch")
    images = torch.tensor(RGB_IMAGES).permute(0, 3, 1, 2)
    labels = torch.tensor(LABELS)
    torch.save((images[TRAIN], labels[TRAIN]), tmp_path / "training.pt")
    torch.save({"data": images[TEST], "targets": labels[TEST]}, tmp_path / "test.pt")
    assert_has_train_and_test_splits(tmp_path, RGB_IMAGES)
    torch.save((images > 99).bfloat16(), tmp_path / "a.pth")
    assert np.array_equal(load_data(tmp_path / "a.pth").images, RGB_IMAGES > 99)


@pytest.mark.parametrize(
    ("suffix", "compress"), [("", bytes), (".gz", gzip.compress), (".gz", bytes)]
)
def test_idx_files_load_with_or_without_gzip_and_raise_if_truncated(tmp_path, suffix, compress):
    images = np.arange(48, dtype=np.uint8).reshape(3, 4, 4)
    labels = np.uint8([2, 0, 1])
    for split, image_count in (("train", 3), ("t10k", 2)):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            data = compress(encode_idx(array[:image_count]))
            (tmp_path / f"{split}-{name}-ubyte{suffix}").write_bytes(data)
    assert_source_equal(load_data(tmp_path), images[..., None], labels=labels)
    assert len(load_data(tmp_path, held_out=True)) == len(load_data(tmp_path, "test")) == 2

    path = tmp_path / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="truncated"):
        load_data(path)


def test_idx_directory_warns_or_raises_if_split_is_missing_or_ambiguous(tmp_path, caplog):
    data = encode_idx(GREY_IMAGES[..., 0])
    (tmp_path / "train-images-idx3-ubyte").write_bytes(data)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(data))
    assert len(load_data(tmp_path)) == 6
    assert not caplog.text
    assert len(load_data(tmp_path, held_out=True)) == 6
    assert "train-images-idx3" in caplog.text
    with pytest.raises(InputError, match="no split 'test'"):
        load_data(tmp_path, "test")
    for variant in ("digits", "letters"):
        (tmp_path / f"emnist-{variant}-test-images-idx3-ubyte").write_bytes(data)
    with pytest.raises(InputError, match=r"several.*emnist-digits.*emnist-letters"):
        load_data(tmp_path, held_out=True)


def test_real_cifar10_and_mnist_files_load(real_data):
    assert load_data(real_data / "cifar10", held_out=True).images.shape == (5000, 32, 32, 3)
    assert load_data(real_data / "mnist", "test").labels[:3].tolist() == [7, 2, 1]
