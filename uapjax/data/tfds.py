"""TensorFlow Datasets as a source, read from ArrayRecord or TFRecord files without TensorFlow."""

import hashlib
import importlib.util
import io
import threading
from typing import Any

import numpy as np
from PIL import Image

from uapjax.data.image_files import decode_image
from uapjax.data.splits import SplitRequest
from uapjax.data.tfrecord import TFRecordReader
from uapjax.errors import InputError, make_missing_extra_error


def _load_builder(name: str, data_dir: str | None) -> Any:
    """Return the TFDS builder for `name`, after downloading and preparing its data if necessary."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise make_missing_extra_error(f"tfds:{name}", "tfds") from error
    try:
        builder = tfds.builder(name, data_dir=data_dir)
    except (tfds.core.DatasetNotFoundError, ValueError) as error:
        raise InputError(f"TFDS has no data set {name!r}, built in or prepared") from error
    if builder.is_prepared():
        return builder
    if importlib.util.find_spec("tensorflow") is None:
        raise make_missing_extra_error(
            f"preparing tfds:{name}, which is not in {builder.data_dir},", "tfds-prepare"
        )
    try:
        builder.download_and_prepare(file_format="array_record")
    except Exception as error:  # builders raise many exception types
        raise InputError(f"could not prepare tfds:{name}: {error}") from error
    return builder


def _open_records(name: str, info: Any, split: str) -> Any:
    """Return a sequence of the serialised examples in `split`. `info` is a `DatasetInfo`."""
    try:
        split_infos = [info.splits[part.strip()] for part in split.split("+")]
        shards = [shard for split_info in split_infos for shard in split_info.file_instructions]
    except (KeyError, ValueError, AssertionError) as error:
        split_list = ", ".join(map(str, info.splits))
        raise InputError(f"tfds:{name} has no split {split!r}; it has {split_list}") from error
    file_format = getattr(info.file_format, "value", "tfrecord")
    if file_format == "array_record":
        from array_record.python.array_record_data_source import ArrayRecordDataSource

        return ArrayRecordDataSource(shards)
    if file_format == "tfrecord":
        return TFRecordReader(shards)
    raise InputError(f"tfds:{name} is prepared as {file_format}, not as ArrayRecord or TFRecord")


class TfdsSource:
    """One split of a TFDS data set, such as "train" or "validation[:1000]"."""

    thread_safe = True

    def __init__(self, name: str, request: SplitRequest, data_dir: str | None = None) -> None:
        info = _load_builder(name, data_dir).info
        # "validation" is preferred because some test splits have no labels.
        held_out_split = "validation" if "validation" in info.splits else "test"
        self.dataset = name
        self.split = request.split or (held_out_split if request.held_out else "train")
        self._records = _open_records(name, info, self.split)
        features = dict(info.features.items())
        if type(features.get("image")).__name__ != "Image":
            raise InputError(f"tfds:{name} has no 'image' feature; it has {', '.join(features)}")
        self.classes = getattr(features.get("label"), "names", None)
        self._has_labels = getattr(features.get("label"), "shape", None) == ()
        self._label_cache: dict[int, int | str] = {}
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Image.Image:
        return decode_image(io.BytesIO(self._read_record(index)), self.name(index))

    def name(self, index: int) -> str:
        return f"image {index} of tfds:{self.dataset} {self.split}"

    def fingerprint(self, index: int) -> bytes:
        return hashlib.sha256(self._read_record(index)).digest()

    def read_label(self, index: int) -> int | str | None:
        """Return one label without decoding its image."""
        if self._has_labels and index not in self._label_cache:
            self._read_record(index)
        return self._label_cache.get(index)

    @property
    def labels(self) -> np.ndarray | None:
        """All labels. Each is stored with its image, so the first access reads the whole split."""
        if not self._has_labels:
            return None
        return np.array([self.read_label(index) for index in range(len(self))])

    def _read_record(self, index: int) -> bytes:
        """Return the encoded image of a record, and cache its label."""
        from tensorflow_datasets.proto import tf_example_pb2

        with self._lock:
            features = tf_example_pb2.Example.FromString(self._records[index]).features.feature
        if self._has_labels:
            label = features["label"]
            strings = [value.decode() for value in label.bytes_list.value]
            self._label_cache[index] = (
                label.int64_list.value or label.float_list.value or strings
            )[0]
        return features["image"].bytes_list.value[0]
