"""Tiny models of transformers, each against the library with its own image processor."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.helpers import compute_relative_error, make_random_images
from uapjax import Encoder, InputError, load_model
from uapjax.models.processors import check_input_spec, get_processor_config, parse_processor_config

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

# The crop margin is even, because uapjax and transformers round an odd margin differently.
IMAGE = Image.fromarray(np.uint8(make_random_images(1, (50, 100, 3))[0] * 255))
TINY_CONFIG = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
VISION_CONFIG = TINY_CONFIG | {"image_size": 16, "patch_size": 8}
SQUARE_SIZE = {"height": 16, "width": 16}
CROP_SETTINGS = {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": SQUARE_SIZE}


def make_processor(processor_type, **settings):
    return getattr(transformers, f"{processor_type}ImageProcessorPil")(**settings)


def load_and_compare(directory, module, processor, output_name="logits", prefix=""):
    """Save `module` in shards, load it with `load_model`, and assert that the outputs match."""
    module.eval().save_pretrained(directory, max_shard_size=module.num_parameters() * 3)
    processor.save_pretrained(directory)
    model = load_model(f"{prefix}{directory}")
    run_module = getattr(module, "get_image_features", module)
    with torch.no_grad():
        outputs = run_module(**processor(IMAGE, return_tensors="pt"))
    if output_name == "class_token":
        expected = outputs.last_hidden_state[:, 0]
    else:
        expected = outputs[output_name]
    pixels = np.asarray(model.preprocessing(IMAGE, *model.input_shape[:2]))
    assert compute_relative_error(model(pixels[None]), expected.numpy()) < 1e-4
    assert isinstance(model, Encoder) == (output_name != "logits")
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"size": SQUARE_SIZE, "do_rescale": False},
        {"size": SQUARE_SIZE, "rescale_factor": 1 / 127.5, "do_normalize": False},
        CROP_SETTINGS,
        CROP_SETTINGS | {"size": {"height": 24, "width": 20}},
    ],
)
def test_builtin_vit_matches_transformers_with_processor_settings(tmp_path, settings):
    config = transformers.ViTConfig(
        **VISION_CONFIG, initializer_range=0.5, id2label={0: "a", 1: "b"}
    )
    module = transformers.ViTForImageClassification(config)
    model = load_and_compare(tmp_path, module, make_processor("ViT", **settings))
    assert model.architecture.startswith("vit:")
    assert model.class_names == ("a", "b")


@pytest.mark.parametrize(
    "processor_type",
    [
        "Beit",
        "Bit",
        "CLIP",
        "ConvNext",
        "DeiT",
        "EfficientNet",
        "Levit",
        "MobileNetV2",
        "MobileViT",
        "PoolFormer",
        "Siglip",
    ],
)
def test_input_spec_reproduces_common_processor(processor_type):
    is_bgr = processor_type == "MobileViT"
    settings = {"size": 288} if processor_type == "MobileViT" else {}
    processor = make_processor(processor_type, **settings)
    input_spec = parse_processor_config(get_processor_config(processor))
    check_input_spec(processor, input_spec, is_bgr)

    height, width, _ = input_spec.shape
    image = IMAGE.resize((99, 99))
    expected = processor(image)["pixel_values"][0].transpose(1, 2, 0)
    pixels = np.asarray(input_spec.preprocessing(image, height, width)) / 255
    actual = (pixels - input_spec.mean) / input_spec.std
    if (input_spec.preprocessing.resize - height) % 2 == 0:
        np.testing.assert_allclose(actual[..., :: -1 if is_bgr else 1], expected, atol=1e-4)


def test_processor_with_extra_steps_is_rejected():
    processor = make_processor("Perceiver")
    with pytest.raises(InputError, match=r"does more than|pads"):
        check_input_spec(processor, parse_processor_config(get_processor_config(processor)), False)


def test_standard_resnet_loads_as_builtin_architecture(tmp_path):
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[1] * 4, layer_type="basic"
    )
    module = transformers.ResNetForImageClassification(config)
    processor = make_processor("ConvNext", size={"shortest_edge": 32})
    assert load_and_compare(tmp_path, module, processor).architecture == "resnet"


def test_other_classifier_is_translated_and_checked_against_config(tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic", num_labels=1001
    )
    module = transformers.ResNetForImageClassification(config)
    processor = make_processor("ConvNext", size={"shortest_edge": 16})
    model = load_and_compare(tmp_path, module, processor)
    assert model.params
    assert model.class_names[1].startswith("tench")

    (tmp_path / "model.safetensors.index.json").unlink()
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    callback_model = load_model(f"torch:{tmp_path}")
    images = make_random_images(2, (16, 16, 3))
    assert not callback_model.params
    assert compute_relative_error(callback_model(images), model(images)) < 1e-4

    config_path = tmp_path / "config.json"
    settings = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(settings | {"depths": [1, 2]}))
    with pytest.raises(InputError, match=r"stages\.1\.layers\.1\S+ is missing"):
        load_model(tmp_path)
    config_path.write_text(json.dumps(settings | {"architectures": ["DetrForObjectDetection"]}))
    with pytest.raises(InputError, match="not an image classifier or encoder"):
        load_model(tmp_path)


@pytest.mark.parametrize("model_type", ["Dinov2", "CLIP", "Siglip", "ViT"])
def test_model_without_head_loads_as_encoder(tmp_path, include_large_models, model_type):
    settings = VISION_CONFIG
    if model_type in ("CLIP", "Siglip"):
        token_settings = {"vocab_size": 4, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
        settings = {"vision_config": VISION_CONFIG, "text_config": TINY_CONFIG | token_settings}
    config = getattr(transformers, f"{model_type}Config")(**settings)
    options = {"add_pooling_layer": False} if model_type == "ViT" else {}
    module = getattr(transformers, f"{model_type}Model")(config, **options)
    output_name = "class_token" if model_type == "ViT" else "pooler_output"
    is_translated = model_type == "CLIP" or include_large_models  # the translation is slow
    processor = make_processor("CLIP", **CROP_SETTINGS)
    encoder = load_and_compare(
        tmp_path, module, processor, output_name, prefix="" if is_translated else "torch:"
    )
    assert bool(encoder.params) == is_translated


@pytest.mark.parametrize("processor_type", ["ViT", "ConvNext", "DeiT"])
def test_missing_processor_settings_take_class_defaults(tmp_path, processor_type):
    config = transformers.ResNetConfig(
        depths=[1, 1, 1, 1], hidden_sizes=[64, 128, 256, 512], layer_type="basic"
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    settings = {"feature_extractor_type": f"{processor_type}FeatureExtractor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    model = load_model(tmp_path)
    expected = parse_processor_config(get_processor_config(make_processor(processor_type)))
    assert (model.input_shape, model.preprocessing) == expected[:2]
    np.testing.assert_allclose(model.params["mean"][...], expected.mean)


def test_download_fetches_both_processor_files(tmp_path, monkeypatch):
    from uapjax.models.pretrained import download_hub_model

    def download_file(repository, file_name, revision):
        (tmp_path / file_name).write_text("{}")
        return tmp_path / file_name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    directory = download_hub_model("owner/name")
    assert len(list(directory.glob("*processor_config.json"))) == 2
