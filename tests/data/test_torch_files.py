"""Both of `torch.save`'s formats, against the objects that were saved."""

import argparse
import collections
import io
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import uapjax
from tests.data.helpers import CreatesDirectory
from uapjax import InputError
from uapjax.data.torch_files import read_torch

torch = pytest.importorskip("torch")


class TensorRecord:
    """Pickles as a tensor with any offset, shape and strides."""

    def __init__(self, *layout):
        self.layout = layout

    def __reduce__(self):
        storage = torch.arange(6.0)._typed_storage()
        return torch._utils._rebuild_tensor_v2, (storage, *self.layout, False, {})


def serialize(content, is_zip=False):
    stream = io.BytesIO()
    torch.save(content, stream, _use_new_zipfile_serialization=is_zip)
    return stream.getvalue()


def deserialize(data):
    return read_torch(io.BytesIO(data), "a.pt")


@pytest.mark.parametrize("is_zip", [True, False])
def test_read_torch_returns_training_checkpoint(is_zip):
    metadata = {
        "args": argparse.Namespace(lr=0.1, out=Path("a/b")),
        "best": np.float64(0.9),
        "milestones": collections.Counter([30, 60]),
    }
    content = metadata | {"weights": torch.ones(2), "curve": np.arange(3)}
    actual = deserialize(serialize(content, is_zip))
    assert actual.pop("weights").tolist() == [1, 1]
    assert actual.pop("curve").tolist() == [0, 1, 2]
    assert actual == metadata


@pytest.mark.parametrize("is_zip", [True, False])
def test_read_torch_with_callable_raises_without_calling_it(tmp_path, is_zip):
    with pytest.raises(InputError, match=r"asks for \w+\.mkdir.*state_dict"):
        deserialize(serialize({"weights": CreatesDirectory(tmp_path / "created")}, is_zip))
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float64", "int64", "int8", "uint8", "bool"]
)
def test_legacy_format_preserves_views_of_one_storage(dtype):
    base = torch.arange(24).reshape(2, 3, 4).to(getattr(torch, dtype))
    tensors = [base, base.permute(2, 0, 1), base[1, :, 1::2], base[1, 2, 3], base[:0]]
    tensors += [base[0, 0].expand(3, 4), torch.nn.Parameter(base, requires_grad=False)]
    for actual, expected in zip(deserialize(serialize(tensors)), tensors, strict=True):
        assert (actual.dtype.name, actual.shape) == (dtype, expected.shape)
        np.testing.assert_array_equal(actual.astype(float), expected.double())


def test_legacy_format_truncated_at_any_length_raises():
    data = serialize({"weights": torch.ones(3), "bias": torch.ones(2)})
    for length in range(len(data)):
        with pytest.raises(InputError, match=r"a\.pt is not a readable"):
            deserialize(data[:length])


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ((4, (3,), (1,)), "buffer"),
        ((-1, (3,), (1,)), "buffer"),
        ((0, (3,), (-1,)), "buffer"),
        ((0, (2**20, 2**20), (0, 0)), "over the limit"),
    ],
)
def test_legacy_format_with_invalid_tensor_layout_raises(layout, message):
    assert deserialize(serialize(TensorRecord(1, (2,), (2,)))).tolist() == [1, 3]
    with pytest.raises(InputError, match=message):
        deserialize(serialize(TensorRecord(*layout)))


def test_read_torch_with_module_or_plain_pickle_raises():
    with pytest.raises(InputError, match=r"could run code.*state_dict"):
        deserialize(serialize(torch.nn.Linear(1, 1)))
    with pytest.raises(InputError, match=r"not written by torch\.save"):
        deserialize(pickle.dumps({"weights": [1.0]}))


def test_legacy_perturbation_and_images_load_without_torch(tmp_path, monkeypatch):
    delta = torch.linspace(-0.03, 0.03, 3 * 8 * 8).reshape(1, 3, 8, 8).requires_grad_()
    images = torch.full((2, 3, 8, 8), 0.5, dtype=torch.bfloat16)
    (tmp_path / "uap.pth").write_bytes(serialize(delta))
    (tmp_path / "data.pt").write_bytes(serialize((images, torch.tensor([0, 1]))))
    expected = delta.detach()[0].permute(1, 2, 0).numpy()
    monkeypatch.setitem(sys.modules, "torch", None)
    np.testing.assert_allclose(uapjax.load_perturbation(tmp_path / "uap.pth").delta, expected)
    source = uapjax.load_data(tmp_path / "data.pt")
    np.testing.assert_array_equal(source.images, np.full((2, 8, 8, 3), 0.5))
