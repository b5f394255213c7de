"""Decoding of transparency and of bit depths above 8."""

import struct

import numpy as np
import pytest
from PIL import Image

from uapjax import InputError
from uapjax.core.preprocessing import Preprocessing
from uapjax.data.image_files import decode_image, preprocess_image


def read_grey_levels(path):
    return (
        preprocess_image(decode_image(path, "a"), (1, 4, 1), Preprocessing(), "a").ravel().tolist()
    )


def write_tiff(path, bit_depth, data, sample_format=1):
    """Write an uncompressed greyscale TIFF with one row of four pixels."""
    tags = {256: 4, 257: 1, 258: bit_depth, 259: 1, 262: 1, 273: 8, 279: len(data)}
    tags[339] = sample_format
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 8 + len(data))
    path.write_bytes(header + data + struct.pack("<H", len(tags)) + entries + bytes(4))
    return path


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_alpha_channel_is_composited_over_white(tmp_path, mode):
    image = Image.new(mode, (4, 1))
    image.putalpha(Image.fromarray(np.uint8([[0, 255, 51, 0]])))
    image.save(tmp_path / "a.png")
    assert read_grey_levels(tmp_path / "a.png") == [255, 0, 204, 255]


@pytest.mark.parametrize(("name", "mode"), [("a.gif", "P"), ("a.png", "P"), ("a.png", "L")])
def test_transparent_colour_becomes_white(tmp_path, name, mode):
    Image.fromarray(np.uint8([[0, 9, 9, 0]])).convert(mode).save(tmp_path / name, transparency=0)
    assert read_grey_levels(tmp_path / name) == [255, 9, 9, 255]


def test_decode_rescales_high_bit_depth_with_known_range(tmp_path):
    ramp = np.arange(4) / 3
    pgm_path = tmp_path / "a.pgm"
    pgm_path.write_bytes(b"P5 4 1 4095 " + (ramp * 4095).astype(">u2").tobytes())
    for path in [
        pgm_path,
        write_tiff(tmp_path / "12.tif", 12, bytes.fromhex("000555aaafff")),
        write_tiff(tmp_path / "16.tif", 16, (ramp * 65535).astype("<u2").tobytes()),
        write_tiff(tmp_path / "32.tif", 32, (ramp * (2**32 - 1)).astype("<u4").tobytes()),
        write_tiff(tmp_path / "31.tif", 32, (ramp * (2**31 - 1)).astype("<i4").tobytes(), 2),
    ]:
        assert read_grey_levels(path) == [0, 85, 170, 255]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", np.uint16([0, 1, 2, 4095])),
        ("a.tif", np.int32([0, 1, 2, 255])),
        ("a.tif", np.int32([0, 1, 2, 65535])),
        ("a.tif", np.int32([-1000, 1, 2, 2**30])),
    ],
)
def test_decode_with_ambiguous_range_raises(tmp_path, name, values):
    Image.fromarray(values[None]).save(tmp_path / name)
    with pytest.raises(InputError, match=f"from {values.min()} to {values.max()}.*ambiguous"):
        read_grey_levels(tmp_path / name)
