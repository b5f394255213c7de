"""Prepare TFDS's MNIST and ImageNet in the directory `sys.argv[1]`, with the download mocked."""

import io
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

from tests.data.helpers import encode_idx
from uapjax import load_data
from uapjax.data.load import load_digits


def prepare_mnist(root):
    """Prepare 60 training and 40 test images, as ArrayRecord and as TFRecord."""
    downloads = {}
    for split, image_count in (("train", 60), ("test", 40)):
        images, labels = load_digits(split)
        for key, array in ((f"{split}_data", images[..., 0]), (f"{split}_labels", labels)):
            downloads[key] = root / key
            downloads[key].write_bytes(encode_idx(array[:image_count]))
    mnist_module = sys.modules[tfds.builder_cls("mnist").__module__]
    download_manager = tfds.download.DownloadManager
    with (
        mock.patch.object(download_manager, "download_and_extract", return_value=downloads),
        mock.patch.multiple(mnist_module, _TRAIN_EXAMPLES=60, _TEST_EXAMPLES=40),
    ):
        load_data("tfds:mnist", data_dir=root / "array_record")  # prepares the data set
        config = tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
        builder = tfds.builder("mnist", data_dir=root / "tfrecord")
        builder.download_and_prepare(download_config=config, file_format="tfrecord")


def prepare_imagenet(data_dir):
    """Prepare three validation images of increasing brightness."""
    manual_directory = data_dir / "downloads/manual"
    manual_directory.mkdir(parents=True, exist_ok=True)
    with tarfile.open(manual_directory / "ILSVRC2012_img_val.tar", "w") as archive:
        for image_id in range(1, 4):
            pixels = np.full((30 * image_id, 50, 3), 60 * image_id, np.uint8)
            stream = io.BytesIO()
            Image.fromarray(pixels).save(stream, "JPEG")
            member = tarfile.TarInfo(f"ILSVRC2012_val_{image_id:08}.JPEG")
            member.size = stream.tell()
            archive.addfile(member, io.BytesIO(stream.getvalue()))
    tfds.builder("imagenet2012", data_dir=data_dir).download_and_prepare(file_format="tfrecord")


if __name__ == "__main__":
    with mock.patch("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True):
        prepare_mnist(Path(sys.argv[1]))
        prepare_imagenet(Path(sys.argv[1], "tfrecord"))
