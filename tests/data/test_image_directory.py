"""`load_data` on directories of image files, with class subdirectories or label tables."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

import uapjax
from tests.helpers import ROOT, make_affine_model, save_image
from uapjax import InputError, Reader, load_data
from uapjax.core.classes import get_imagenet_names
from uapjax.data.image_files import decode_image
from uapjax.data.outputs import MANIFEST_NAME
from uapjax.run.labels import resolve_true_classes

SHAPE = (4, 6, 3)
GREY = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
RGB = np.stack([GREY] * 3, -1)
CLASS_NAMES = ("cat", "dog", "Émeu")


def make_model(class_names=CLASS_NAMES):
    class_count = len(class_names)
    weights = np.zeros((np.prod(SHAPE), class_count))
    return make_affine_model(weights, np.arange(class_count), SHAPE, class_names=class_names)


def load_classes(directory, class_names=CLASS_NAMES, **options):
    """Return each image's class index for a model with `class_names`, or None."""
    model = make_model(class_names)
    classes = resolve_true_classes(model, Reader(load_data(directory, **options), model), False)
    return None if classes is None else classes.tolist()


def write_images(directory, *names):
    for name in names:
        save_image(directory / name, RGB, format="PNG")
    return directory


def write_rotated_image(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate 90° clockwise to display
    Image.fromarray(np.rot90(RGB)).save(path, "PNG", exif=exif)


IMAGE_WRITERS = {
    "upper.PNG": lambda path: save_image(path, RGB),
    "really a png.jpg": lambda path: save_image(path, RGB, format="PNG"),
    "no extension": lambda path: save_image(path, RGB, format="PNG"),
    "灰色.png": lambda path: save_image(path, GREY),
    "palette.gif": lambda path: Image.fromarray(GREY).convert("P").save(path),
    "alpha.png": lambda path: Image.fromarray(RGB).convert("RGBA").save(path),
    "cmyk.tif": lambda path: Image.fromarray(RGB).convert("CMYK").save(path),
    "16-bit.png": lambda path: save_image(path, GREY.astype(np.uint16) * 257),
    "rotated.png": write_rotated_image,
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_image_formats_and_modes_decode_to_same_pixels(tmp_path, name):
    IMAGE_WRITERS[name](tmp_path / name)
    write_images(tmp_path, ".hidden.png", ".git/a.png", "__MACOSX/a.png")
    for filename in ("notes.txt", "Thumbs.db", "._a.jpg"):
        (tmp_path / filename).write_text("P1 is not an image")
    reader = Reader(load_data(tmp_path), make_model())
    np.testing.assert_array_equal(reader.pixels(slice(None)), [RGB])


@pytest.mark.parametrize("size", [(60, 40), (5, 90), (1, 1), (30_000, 1)])
def test_image_of_any_size_is_resized(tmp_path, size):
    Image.new("RGB", size, (1, 2, 3)).save(tmp_path / "a.png")
    assert (Reader(load_data(tmp_path), make_model()).pixels([0]) == [1, 2, 3]).all()


@pytest.mark.parametrize("byte_count", [0, 60])
def test_truncated_image_raises_with_filename(tmp_path, byte_count):
    path = write_images(tmp_path, "a.png", "b.png") / "b.png"
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=r"b\.png"):
        uapjax.evaluate(make_model(), load_data(tmp_path), np.zeros(SHAPE))


def test_image_over_pixel_limit_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(f"{decode_image.__module__}.MAX_PIXELS", 23)
    with pytest.raises(InputError, match="limit of 23"):
        load_data(write_images(tmp_path, "a.png"))[0]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["n01443537", "n15075141"], [1, 999]),
        (["Great_White_Shark", "toilet paper"], [2, 999]),
        (["10", "2"], [10, 2]),
        (["n02012849", "n03126707"], [134, 517]),
        (["crane", "tench"], None),
        (["1", "1000"], [0, 999]),
        (["0", "1000"], None),
        (["goldfish", "unicorn"], None),
        (["goldfish", "."], None),
    ],
)
def test_subdirectory_names_map_to_imagenet_classes(tmp_path, directories, expected):
    write_images(tmp_path, *(f"{name}/a.png" for name in directories))
    assert load_classes(tmp_path, get_imagenet_names()) == expected


def test_subdirectory_names_match_in_any_case_and_unicode_form(tmp_path):
    assert load_classes(write_images(tmp_path, "Dog/a.png", "e\u0301meu/a.png")) == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "filename,label\na.png,dog\nb c.png,Émeu\n",
        "\ufeffFile Name;Label;\r\na.png;dog;\r\n;;\r\nb c.png;Émeu;\r\n",
        'My labels\n\nnote\tclass\timage\n"x\ty"\tdog\ta\nz\t Émeu \timages\\B C.PNG',
        "sep=,\nb c.png,2.0\n./a.png,1\nelsewhere.png,0\n",
    ],
)
def test_label_table_loads_in_common_csv_dialects(tmp_path, text):
    (write_images(tmp_path, "a.png", "b c.png") / "labels.csv").write_bytes(text.encode())
    assert load_classes(tmp_path) == [1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"filename,label\nx/a.png,dog\nx/a.png,cat", "line 3"),
        (b"filename,label\na.png,dog", "several images"),
        (b"filename,label,Label\nx/a.png,dog,cat", "two columns are named 'label'"),
        (b"one,two,three\nx/a.png,dog,cat", "header"),
        (b"filename,label\nb.png,dog", "none of the images"),
        ("filename,label\nx/a.png,Émeu".encode("cp1252"), "UTF-8"),
    ],
)
def test_invalid_or_ambiguous_label_table_raises(tmp_path, data, message):
    table = tmp_path / "table.csv"
    table.write_bytes(data)
    with pytest.raises(InputError, match=message):
        load_data(write_images(tmp_path / "images", "x/a.png", "y/a.png"), labels=table)


@pytest.mark.parametrize(
    ("directory", "text"),
    [
        ("val", "train/1.png,cat\ntrain/2.png,cat\nval/1.png,dog\nval/2.png,Émeu"),
        ("b/images", "path,label\n/x/a/images/1.png,cat\n/x/b/images/1.png,dog\nb/images/2,Émeu"),
        ("val", "id,name,label\n1,2.png,Émeu\n2,1.png,dog"),
        ("val", "id,name,label\n1,2,Émeu\n2,1,dog"),
        ("val", "id,photo,label\n1,2.png,Émeu\n2,1.png,dog"),
        ("val", "id,name,label\n1,Rex,dog\n2,Bruce,Émeu"),
        ("val", "id\tpath\tlabel\n1\ttrain/1.png\t0\n2\tval/1.png\t1\n3\tval/2.png\t2.00E+00"),
        ("val", "2,2.png\n1,1.png"),
        (
            "val",
            "ImageId,URL,x1,TrueLabel,TargetClass\n1,http://a/2.png,0.5,2,1\n2,http://a/1.png,0,3,1",
        ),
        ("val", "".join(f"other{i}.JPEG 0\n" for i in range(2000)) + "1.png 1\n2.png   2\n"),
        ("val", "filename label\n1 dog\n2 Émeu"),
    ],
    ids=lambda text: text[:20],
)
def test_label_table_with_extra_rows_and_columns_selects_correct_labels(tmp_path, directory, text):
    table = tmp_path / "table.txt"
    table.write_text(text, "utf-8")
    assert load_classes(write_images(tmp_path / directory, "1.png", "2.png"), labels=table) == [
        1,
        2,
    ]


@pytest.mark.parametrize(
    ("directory", "text", "message"),
    [
        ("val", "train/1.png,cat\ntrain/2.png,cat", "none of the images"),
        ("renamed", "a/1.png,cat\nb/1.png,dog", "only the rows for this directory"),
        ("val", "id,filename,label\n1,x.png,cat\n2,y.png,dog", "none of the images"),
        ("val", "id,photo,label\n1,2,cat\n2,1,dog", "both 'id' and 'photo'"),
        ("val", "id,filename\n1,1.png\n2,2.png", "no column 'label'"),
    ],
)
def test_label_table_that_does_not_identify_the_images_raises(tmp_path, directory, text, message):
    table = tmp_path / "table.csv"
    table.write_text(text)
    with pytest.raises(InputError, match=message):
        load_data(write_images(tmp_path / directory, "1.png", "2.png"), labels=table)


def test_label_table_skips_rows_for_other_subdirectory(tmp_path):
    (tmp_path / "labels.csv").write_text("a/1.png,cat\nb/1.png,dog\nb/2.png,Émeu\na/2.png,cat")
    assert load_classes(write_images(tmp_path, "b/1.png", "b/2.png")) == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "my cat, asleep.JPEG 2\nz.png 1\n",
        "my cat, asleep.JPEG great white shark\nz.png goldfish, Carassius auratus\n",
        "my cat, asleep.JPEG\tn01484850\t0\t0\t63\t63\nz.png\tn01443537\t1\t2\t3\t4\n",
    ],
)
def test_label_list_without_header_allows_spaces_and_commas(tmp_path, text):
    table = tmp_path / "val.txt"
    table.write_text(text)
    write_images(tmp_path, "my cat, asleep.JPEG", "z.png")
    assert load_classes(tmp_path, get_imagenet_names(), labels=table) == [2, 1]


def list_image_names(directory):
    return [path.relative_to(directory).as_posix() for path in load_data(directory).paths]


def test_outputs_in_manifest_are_excluded_from_data(tmp_path):
    write_images(
        tmp_path, "cat/a.png", "figure.png", "run/f.png", "run/user.png", "out/adv/cat/a.png"
    )
    for directory, manifest in {
        ".": {"files": {"figure.png": ["0"], "run/f.png": ["0"]}},
        "out/adv": {"images": ["cat/a.png"]},
    }.items():
        (tmp_path / directory / MANIFEST_NAME).write_text(json.dumps({"format": 2, **manifest}))
    assert list_image_names(tmp_path) == ["cat/a.png", "run/user.png"]
    assert list_image_names(tmp_path / "run") == ["user.png"]
    assert list_image_names(tmp_path / "out/adv") == ["cat/a.png"]
    assert list_image_names(tmp_path / "out/adv/cat") == ["a.png"]
    with pytest.raises(InputError, match="no images"):
        load_data(tmp_path / "out")
    assert list_image_names(write_images(tmp_path / "out/adv", "b.png")) == ["b.png", "cat/a.png"]
    assert list_image_names(write_images(tmp_path / "out/adv", "a.jpg")) == ["a.jpg", "b.png"]


def test_corrupt_manifest_raises(tmp_path):
    write_images(tmp_path, "a.png")
    (tmp_path / MANIFEST_NAME).write_text("[")
    with pytest.raises(InputError, match="is corrupt"):
        load_data(tmp_path)


def test_figures_without_manifest_are_excluded_by_sibling_files(tmp_path):
    figures = ["perturbation.png", "report.png", "demo.png", "transfer.png"]
    write_images(
        tmp_path, *(f"{directory}/{name}" for directory in ("outputs", "user") for name in figures)
    )
    (tmp_path / "outputs/noise").mkdir()
    for name in ["perturbation.npz", "noise/perturbation.npz", "../user/transfer.json"]:
        (tmp_path / "outputs" / name).touch()
    shutil.copy(ROOT / "tests/store/format1/sweep/report.csv", tmp_path / "outputs")
    (tmp_path / "outputs/transfer.json").write_text(
        json.dumps({"format": 1, "setup": {}}, indent=1)
    )
    assert list_image_names(tmp_path) == [f"user/{name}" for name in sorted(figures)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [(("7", "1,000"), [7, 1000]), (("7", "1\xa0000"), [7, 1000]), (("7.000", "1.000"), [7, 1])],
)
def test_label_table_resolves_thousands_separators(tmp_path, cells, expected):
    (tmp_path / "labels.csv").write_text("a.png;{}\nb.png;{}".format(*cells), "utf-8")
    assert load_data(write_images(tmp_path, "a.png", "b.png")).labels.tolist() == expected


def test_images_with_annotation_files_are_kept_and_skipped_images_are_reported(tmp_path, caplog):
    write_images(tmp_path, "a.png", "report.png", ".hidden.png", "._a.png", "scan.dcm.txt")
    for name in ("a.json", "a.pdf", "report.csv", "scan.dcm"):
        (tmp_path / name).write_text('{"boxes": []}')
    assert [path.name for path in load_data(tmp_path).paths] == [
        "a.png",
        "report.png",
        "scan.dcm.txt",
    ]
    assert "1 image(s) with a hidden name" in caplog.text
    assert "1 image(s) in an unsupported format" in caplog.text


@pytest.mark.parametrize("delimiter", [" ", ",", "\t", ";"])
@pytest.mark.parametrize("labels", [("2", "1"), ("Émeu", "dog")])
@pytest.mark.parametrize("suffix", [".JPEG", ""])
def test_label_list_with_bounding_boxes_uses_first_two_columns(tmp_path, delimiter, labels, suffix):
    write_images(tmp_path, "a.JPEG", "b.JPEG")
    rows = [
        [name + suffix, label, "0", "1", "120.5", "96"]
        for name, label in zip("ab", labels, strict=True)
    ]
    (tmp_path / "val.txt").write_text("\n".join(map(delimiter.join, rows)), "utf-8")
    assert load_classes(tmp_path, labels=tmp_path / "val.txt") == [2, 1]
