"""Parsing of model names, and the small networks that a name can train."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from uapjax import InputError, evaluate, load_data, load_model
from uapjax.models.names import ModelSpec, get_short_label, parse_model_name
from uapjax.store import digests

pytestmark = pytest.mark.usefixtures("temporary_working_directory")


def write_file(path, text=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_weights(path):
    write_file(path)
    safetensors.numpy.save_file({"w": np.zeros(1, np.float32)}, path)


def test_directory_without_model_does_not_shadow_builtin_name(lenet):
    for name in ("digits/3", "lenet", "fc/2", "lenet+fc", "resnet18", "timm/resnet18.a1_in1k"):
        write_file(f"{name}/notes.txt")
    assert digests.hash_classifier(load_model("lenet", ".")) == digests.hash_classifier(lenet)
    assert parse_model_name("lenet+fc") == [ModelSpec("small", "lenet"), ModelSpec("small", "fc")]
    expected = [ModelSpec("hub", "timm/resnet18.a1_in1k")]
    assert parse_model_name("resnet18") == parse_model_name("timm/resnet18.a1_in1k") == expected


@pytest.mark.parametrize(
    ("name", "prefixed_name"),
    [
        ("fc", "builtin:fc"),
        ("resnet18", "builtin:resnet18"),
        ("timm/resnet18.a1_in1k", "hf:timm/resnet18.a1_in1k"),
        ("lenet+fc", "builtin:lenet+builtin:fc"),
    ],
)
@pytest.mark.parametrize("root", [".", "sweeps"])
def test_ambiguous_name_raises_with_both_unambiguous_forms(name, prefixed_name, root):
    builtin_specs = parse_model_name(name)
    write_weights(f"{root}/{name}/model.safetensors")
    write_file(f"{root}/{name}/config.json", "{}")
    with pytest.raises(InputError) as error_info:
        load_model(name, root)
    assert f"write {prefixed_name} or ./{name}" in str(error_info.value)
    assert parse_model_name(prefixed_name, root) == builtin_specs
    local_specs = [ModelSpec("path", str(Path(root, name)))]
    assert parse_model_name(f"./{name}", root) == parse_model_name(Path(name), root) == local_specs


@pytest.mark.parametrize(
    "stem", ["a+b", "lenet@2", "12:30", "a b", "c++@x.py:y#1", "fc+x", "Пробы"]
)
def test_parse_model_name_accepts_special_characters_in_paths(stem):
    nested_path = f"{stem}/{stem}.pth"
    path = f"{stem}.pth"
    write_weights(nested_path)
    write_weights(path)
    write_file(f"{stem}/m.py")
    name = f"{nested_path} + lenet@{stem}+torch:{stem}/m.py:make@{nested_path}#ema+{path}+fc"
    assert parse_model_name(name) == [
        ModelSpec("path", nested_path),
        ModelSpec("small", "lenet", stem),
        ModelSpec("factory", f"{stem}/m.py:make", nested_path, "ema", use_torch=True),
        ModelSpec("path", path),
        ModelSpec("small", "fc"),
    ]


def test_parse_model_name_searches_root_before_working_directory():
    for path in ("sweeps/w/a.pth", "w/a.pth", "w/b.pth", "sweeps/m.py"):
        write_weights(path)
    assert parse_model_name(r"w\a.pth+w/b.pth+m.py:f@w\a.pth+resnet18@w/a.pth", "sweeps") == [
        ModelSpec("path", "sweeps/w/a.pth"),
        ModelSpec("path", "w/b.pth"),
        ModelSpec("factory", "sweeps/m.py:f", "sweeps/w/a.pth"),
        ModelSpec("timm", "resnet18", "sweeps/w/a.pth"),
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet18.a1_in1k", "did you mean timm/resnet18.a1_in1k"),
        ("convnext_tiny", "timm/convnext_tiny"),
        ("lenat", "did you mean 'lenet'"),
        ("runs/best.pth", "no such model file or directory: runs/best.pth"),
        ("resnet18@best.pth", "no such model file or directory: best.pth"),
        (Path("lenet"), "no such model file"),
        ("lenet+", "unknown model"),
        ("a+" * 1000, "limited"),
        ("torch:lenet", "no PyTorch module"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_load_model_with_invalid_name_raises_with_hint(name, message):
    with pytest.raises(InputError, match=message):
        load_model(name)


def test_short_label_omits_directories_suffixes_and_data():
    write_weights("a+b/best.pth.tar")
    assert get_short_label("a+b/best.pth.tar+lenet@data/x.npz") == "best+lenet"
    assert get_short_label(r"torch:nets\model.py:make@w/epoch3.pt") == "model:make@epoch3"
    assert get_short_label("hub/vit-small/model.safetensors") == "vit-small"


@pytest.mark.parametrize("labels", [range(1, 27), range(100), ["cat", "dog", "Émeu"]], ids=len)
def test_small_network_trains_on_arbitrary_labels(labels, monkeypatch):
    monkeypatch.setattr("uapjax.models.small_models._MIN_TRAINING_IMAGES", 4000)
    class_indices = np.arange(300) % len(labels)
    images = np.random.default_rng(0).integers(2, size=(len(labels), 28, 28), dtype=np.uint8) * 255
    os.mkdir("a+b@c")
    np.savez("a+b@c/data.npz", images=images[class_indices], labels=np.array(labels)[class_indices])
    model = load_model("fc@data.npz", root="a+b@c")
    assert model.class_names == tuple(map(str, labels))
    assert (model(images[..., None]).argmax(1) == np.arange(len(labels))).all()
    result = evaluate(model, load_data("a+b@c/data.npz"), np.zeros((28, 28, 1)), controls=False)
    assert result.clean_accuracy == 1
