"""How `load_data` resolves names and paths."""

from pathlib import Path

import numpy as np
import pytest

from tests.helpers import save_image
from uapjax import InputError, load_data


def write_images(directory, image_count):
    for index in range(image_count):
        save_image(directory / f"{index}.png", np.zeros((2, 2), np.uint8))


def test_bundled_digits_have_balanced_disjoint_splits():
    train = load_data("digits")
    test = load_data("digits", held_out=True)
    assert set(np.bincount(train.labels)) == {400}
    assert set(np.bincount(test.labels)) == {100}
    assert set(map(bytes, train.images)).isdisjoint(map(bytes, test.images))


def test_bundled_digits_have_numpy_integer_labels():
    labels = load_data("digits").labels
    assert type(labels) is np.ndarray
    assert labels.dtype.kind == "i"
    assert labels.shape == (4000,)


@pytest.mark.parametrize("has_root", [False, True])
def test_load_data_raises_only_if_digits_also_names_local_data(tmp_path, monkeypatch, has_root):
    root = tmp_path if has_root else None
    (tmp_path / "digits").mkdir()
    (tmp_path / "digits/notes.txt").write_text("not data")
    monkeypatch.chdir(tmp_path / "digits" if has_root else tmp_path)
    assert len(load_data("digits", root=root)) == 4000
    write_images(tmp_path / "digits", 2)
    with pytest.raises(InputError, match=r"'builtin:digits' or '\./digits'"):
        load_data("digits", root=root)
    assert len(load_data("builtin:digits", "test", root=root)) == 1000
    assert len(load_data("./digits", root=root)) == len(load_data(Path("digits"), root=root)) == 2


def test_load_data_searches_root_before_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, image_count in [("sweep/a/b", 1), ("a/b", 2), ("c", 3)]:
        write_images(tmp_path / directory, image_count)
    assert [len(load_data(name, root="sweep")) for name in ("a/b", "a\\b", "c")] == [1, 1, 3]
    assert len(load_data("a/b")) == 2


@pytest.mark.parametrize("name", ["a[1]*?", "a+b@c:d", "~nobody here", "a\\b", "данные", "tfds:x"])
def test_load_data_opens_path_with_special_characters(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / name, 2)
    assert len(load_data(Path(name))) == len(load_data(name.replace("tfds", "./tfds"))) == 2
