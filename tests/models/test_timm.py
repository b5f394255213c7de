"""timm models with seeded weights, saved as timm saves them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import make_random_images
from tests.models.reference import (
    assert_outputs_match,
    make_reference,
    randomize_weights,
    save_safetensors,
)
from uapjax import Encoder, InputError, Preprocessing, load_model
from uapjax.models.load import _detect_antialiased_variant

timm = pytest.importorskip("timm")
torch = pytest.importorskip("torch")
TINY_VIT_ARGS = {"depth": 1, "embed_dim": 12, "num_heads": 2, "img_size": 32}


def save_hub_directory(directory, module, use_safetensors=True, **config):
    from timm.models._hub import save_for_hf

    save_for_hf(module, directory, config, safe_serialization=use_safetensors)
    return directory


def test_bfloat16_resnet_directory_loads_as_builtin_architecture(tmp_path):
    module = randomize_weights(timm.create_model("resnet18", num_classes=3)).to(torch.bfloat16)
    save_hub_directory(tmp_path, module, use_safetensors=False, label_names={0: "a", 2: "c"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["pretrained_cfg"] |= {"input_size": [3, 32, 32], "mean": [0.5] * 3, "std": [0.2] * 3}
    (tmp_path / "config.json").write_text(json.dumps(config))

    classifier = load_model(tmp_path / "pytorch_model.bin")
    assert classifier.architecture == "resnet"
    assert classifier.class_names == ("a", "1", "c")
    assert classifier.preprocessing == Preprocessing(33, "bicubic")
    reference = make_reference(module.float(), [0.5], [0.2])
    assert_outputs_match(classifier, reference, make_random_images(2, (32, 32, 3)))

    test_config = timm.data.resolve_data_config(model=module, use_test_size=True)
    assert test_config["input_size"] == (3, 288, 288)
    assert test_config["crop_pct"] == 1
    test_classifier = load_model(f"{tmp_path}#test")
    assert test_classifier.input_shape == (288, 288, 3)
    assert test_classifier.preprocessing.resize == 288

    module.extra = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match=r"extra\.bias"):
        load_model(save_safetensors(module, tmp_path / "model.safetensors"))


@pytest.mark.parametrize(
    ("name", "class_count", "is_encoder"),
    [
        ("vit_tiny_patch16_224", 5, False),
        ("vit_tiny_patch16_224", 0, True),
        ("vit_base_patch16_clip_224.openai", 512, True),
    ],
)
def test_directory_with_model_args_matches_timm(
    tmp_path, include_large_models, name, class_count, is_encoder
):
    model_args = TINY_VIT_ARGS | {"img_size": (32, 48)}
    module = timm.create_model(name, num_classes=class_count, **model_args)
    prefix = "torch:" if is_encoder and not include_large_models else ""  # skips the translation
    model = load_model(f"{prefix}{save_hub_directory(tmp_path / 'a#b?c@d', module)}")
    config = module.pretrained_cfg
    assert isinstance(model, Encoder) == is_encoder
    reference = make_reference(module, config["mean"], config["std"])
    assert_outputs_match(model, reference, make_random_images(2, (32, 48, 3)))

    image = Image.fromarray(np.uint8(make_random_images(1, (70, 106, 3))[0] * 255))
    crop_options = {key: config[key] for key in ("interpolation", "crop_pct")}
    expected = timm.data.create_transform((3, 32, 48), normalize=False, **crop_options)(image)
    np.testing.assert_array_equal(model.preprocessing(image, 32, 48), expected.permute(1, 2, 0))


def test_timm_factory_restores_checkpoint(tmp_path):
    (tmp_path / "user.py").write_text(
        f"import timm\nmake = lambda: timm.create_model('vit_tiny_patch16_224', **{TINY_VIT_ARGS})"
    )
    module = timm.create_model("vit_tiny_patch16_224", **TINY_VIT_ARGS)
    torch.save({"state_dict": module.state_dict()}, tmp_path / "last.pth.tar")
    classifier = load_model("torch:user.py:make@last.pth.tar", tmp_path)
    reference = make_reference(module, [0.5], [0.5])
    assert_outputs_match(classifier, reference, make_random_images(2, (32, 32, 3)))
    with pytest.raises(InputError, match=r"cls_token is \(1, 1, 12\), not \(1, 1, 192\)"):
        load_model("vit_tiny_patch16_224@last.pth.tar", tmp_path)


def test_checkpoint_of_other_architecture_loads_only_with_its_name(tmp_path):
    module = randomize_weights(timm.create_model("test_resnet", num_classes=4))
    torch.save({"model": torch.nn.DataParallel(module, []).state_dict()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match="TIMM_NAME@"):
        load_model(tmp_path / "w.pth")
    with pytest.raises(InputError, match="did you mean 'test_resnet'"):
        load_model("test_resnett@w.pth", tmp_path)
    classifier = load_model("torch:test_resnet@w.pth", tmp_path)
    reference = make_reference(module, module.pretrained_cfg["mean"], module.pretrained_cfg["std"])
    assert_outputs_match(classifier, reference, make_random_images(2, classifier.input_shape))


@pytest.mark.usefixtures("require_large_models")
def test_antialiased_resnet_warns_unless_file_name_identifies_it(tmp_path, caplog):
    module = randomize_weights(timm.create_model("resnetblur18", num_classes=4))
    path = save_safetensors(module, tmp_path / "weights.safetensors")
    load_model(path)
    assert f"write resnetblur18@{path}" in caplog.text
    classifier = load_model(path.rename(tmp_path / "ResNetBlur18_best.safetensors"))
    assert_outputs_match(classifier, make_reference(module), make_random_images(2, (224, 224, 3)))


def get_tensor_shapes(architecture):
    with torch.device("meta"):
        state = timm.create_model(architecture).state_dict()
    return {key: tensor.shape for key, tensor in state.items()}


@pytest.mark.parametrize(
    ("path", "variant", "has_warning"),
    [
        ("resnetblur50.safetensors", "resnetblur50", False),
        ("resnetaa50.a1h_in1k/last.pth", "resnetaa50", False),
        ("resnet50-0676ba61.pth", None, False),
        ("best.pth", None, True),
    ],
)
def test_antialiased_variant_is_detected_from_path(caplog, path, variant, has_warning):
    shapes = get_tensor_shapes("resnet50")
    assert get_tensor_shapes(variant or "resnetblur50") == shapes
    tensors = {key: np.broadcast_to(0, shape) for key, shape in shapes.items()}
    assert _detect_antialiased_variant(Path("runs", path), tensors) == variant
    assert ("resnetblur50@" in caplog.text) == has_warning


@pytest.mark.parametrize("size", [(64, 48), (45, 70), (33, 33)])
def test_crop_fraction_above_one_pads_as_timm_does(size):
    from uapjax.models.timm_models import _get_input_spec

    config = {
        "input_size": (3, 32, 32),
        "crop_pct": 1.15,
        "interpolation": "bicubic",
        "mean": [0],
        "std": [1],
    }
    image = Image.fromarray(np.uint8(make_random_images(1, (*size, 3))[0] * 255))
    expected = timm.data.create_transform(**config)(image).permute(1, 2, 0).numpy()
    actual = _get_input_spec(config).preprocessing(image, 32, 32)
    np.testing.assert_allclose(np.asarray(actual) / 255, expected, atol=1e-6)
