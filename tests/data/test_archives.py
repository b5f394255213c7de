import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import CreatesDirectory
from uapjax import InputError
from uapjax.data.archives import memory_map_npy, read_npy, read_npz
from uapjax.data.pickles import read_pickle

ARRAY = np.arange(24, dtype=">i2").reshape(2, 3, 4)


def make_truncated_npy(declared_byte_count):
    header = {"descr": "|u1", "fortran_order": False, "shape": (declared_byte_count,)}
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue() + bytes(10)


@pytest.mark.parametrize("make_file", [Path, str, lambda path: io.BytesIO(path.read_bytes())])
def test_numpy_readers_accept_paths_and_streams(tmp_path, make_file):
    np.save(tmp_path / "a.npy", ARRAY)
    np.savez_compressed(tmp_path / "a.npz", a=ARRAY, b="text")
    np.testing.assert_array_equal(read_npy(make_file(tmp_path / "a.npy"), "a"), ARRAY)
    arrays = read_npz(make_file(tmp_path / "a.npz"), "a")
    np.testing.assert_array_equal(arrays["a"], ARRAY)
    assert arrays["b"] == "text"


def test_read_npz_with_total_size_over_max_bytes_raises(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", a=ARRAY, b="text")
    with pytest.raises(InputError, match="requires 64 bytes, over the limit"):
        read_npz(tmp_path / "a.npz", "a", max_bytes=63)


@pytest.mark.parametrize(
    ("declared_byte_count", "message"), [(10**11, "requires 100,000,000,000"), (99, "readable")]
)
def test_numpy_readers_with_truncated_file_raise(tmp_path, declared_byte_count, message):
    data = make_truncated_npy(declared_byte_count)
    (tmp_path / "a.npy").write_bytes(data)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("images.npy", data)
    with pytest.raises(InputError, match=message):
        read_npy(tmp_path / "a.npy", "a.npy")
    with pytest.raises(InputError, match=message):
        read_npz(tmp_path / "a.npz", "a.npz")
    with pytest.raises(InputError, match=message):
        memory_map_npy(tmp_path / "a.npy")


@pytest.mark.parametrize("protocol", range(6))
def test_read_pickle_restores_arrays_and_containers(protocol):
    arrays = [ARRAY, ARRAY.T, ARRAY.transpose(1, 0, 2).astype("f4"), np.array(["é", "ab"])]
    containers = {b"key": [1, 2.5, None, {3}, b""], "scalar": np.float32(1.5)}
    data = pickle.dumps((arrays, containers), protocol)
    actual_arrays, actual_containers = read_pickle(io.BytesIO(data), "a")
    assert actual_containers == containers
    assert all(map(np.array_equal, actual_arrays, arrays))


def test_readers_with_pickled_objects_raise_without_running_code(tmp_path):
    payload = CreatesDirectory(tmp_path / "created")
    np.save(tmp_path / "a.npy", np.array([payload]))
    np.savez(tmp_path / "a.npz", images=np.array([payload]))
    for read_file, file in [
        (read_npy, tmp_path / "a.npy"),
        (read_npz, tmp_path / "a.npz"),
        (read_npy, io.BytesIO(pickle.dumps(payload))),
        (read_pickle, io.BytesIO(pickle.dumps({"data": payload}))),
        (read_pickle, io.BytesIO(pickle.dumps(np.array([1, None])))),
    ]:
        with pytest.raises(InputError):
            read_file(file, "a")
    assert not (tmp_path / "created").exists()
