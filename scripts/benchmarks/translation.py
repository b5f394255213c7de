"""Translated PyTorch models: which families translate, with what error, and how fast they run."""

import time
from functools import partial
from typing import Any

import jax
import numpy as np
from benchmarks.gradients import (
    compute_input_gradient,
    get_best_time,
    map_input_gradient,
    split_batches,
)
from benchmarks.harness import BenchmarkRun, Workload, measure_min_times

import uapjax

# One of the smallest members of each of timm's families.
_TIMM_MODELS = """resnet10t mobilenetv3_small_050 tf_efficientnet_lite0 convnext_atto densenet121
swin_tiny_patch4_window7_224 vit_tiny_patch16_224 regnety_002 mixer_s32_224 vgg11_bn inception_v3
resnetblur18 convnextv2_atto mobilenetv4_conv_small_035 ghostnet_050 poolformer_s12 pvt_v2_b0
levit_128s mobilevit_xxs edgenext_xx_small xcit_nano_12_p16_224 pit_ti_224 coat_lite_tiny
efficientformerv2_s0 efficientvit_b0 test_nfnet resnest14d skresnet18 eca_resnext26ts dla34
ese_vovnet19b_dw cs3darknet_focus_s repvgg_a0 fasternet_t0 starnet_s050 eva02_tiny_patch14_224
maxvit_pico_rw_256 crossvit_tiny_240 visformer_tiny halonet26t lambda_resnet26t mambaout_femto
hgnetv2_b0 selecsls42"""
_TRANSFORMERS_MODELS = ("ViT", "ConvNext", "Swin", "Dinov2", "CLIPVision")
_DEFAULT_BATCH_SIZES = (1, 2, 4, 8)
# The timed models, and the batch sizes at which PyTorch runs them.
_BATCH_SIZES = {
    "mobilenetv3_small_100": (2, 4, 8, 16, 32),
    "mobilenetv3_large_100": (1, 2, 4, 8, 16),
    "efficientnet_b0": _DEFAULT_BATCH_SIZES,
    "convnext_tiny": _DEFAULT_BATCH_SIZES,
    "densenet121": _DEFAULT_BATCH_SIZES,
    "swin_tiny_patch4_window7_224": _DEFAULT_BATCH_SIZES,
    "cifar_resnet56": (8, 16, 32, 64, 128),
}


def _build_cifar_resnet(blocks_per_stage: int) -> Any:
    """Return He et al.'s CIFAR ResNet, whose shortcuts subsample and zero-pad the channels."""
    from torch import nn

    def build_conv_norm(in_channels: int, out_channels: int) -> list[Any]:
        stride = 2 if out_channels == 2 * in_channels else 1
        convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        return [convolution, nn.BatchNorm2d(out_channels)]

    class Block(nn.Sequential):
        def __init__(self, in_channels: int, out_channels: int) -> None:
            super().__init__(
                *build_conv_norm(in_channels, out_channels),
                nn.ReLU(True),
                *build_conv_norm(out_channels, out_channels),
            )
            self.padding = (out_channels - in_channels) // 2

        def forward(self, x: Any) -> Any:
            y = super().forward(x)
            if self.padding:
                x = nn.functional.pad(x[..., ::2, ::2], (0, 0, 0, 0, self.padding, self.padding))
            y += x
            return y.relu_()

    channels = [16, *np.repeat([16, 32, 64], blocks_per_stage).tolist()]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    stem = [*build_conv_norm(3, 16), nn.ReLU(True)]
    return nn.Sequential(*stem, *map(Block, channels, channels[1:]), *head)


def _build_transformers_model(family: str) -> Any:
    import transformers

    sizes = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    if family in ("ConvNext", "Swin"):
        sizes = {}
    config = getattr(transformers, f"{family}Config")(num_labels=10, **sizes)
    suffix = "ModelWithProjection" if family == "CLIPVision" else "ForImageClassification"
    return getattr(transformers, family + suffix)(config)


def _randomize_constant_weights(module: Any) -> None:
    """Replace zero scales and identity batch norms, which would hide a mistranslated branch."""
    import torch

    for name, tensor in module.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("bias", "running_mean")):
            tensor.add_(0.1 * torch.randn_like(tensor))
        elif tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
            is_scale = tensor.squeeze().ndim <= 1
            if is_scale:
                tensor.uniform_(0.4, 1.0)
            else:
                tensor.normal_(0, 0.02)


def _build_random_module(model_name: str) -> tuple[Any, tuple[int, int, int]]:
    """Return a frozen module with seeded random weights, and its (H, W, C) input shape."""
    import timm
    import torch

    torch.manual_seed(0)
    if model_name == "cifar_resnet56":
        module = _build_cifar_resnet(9)
        side = 32
    elif model_name in _TRANSFORMERS_MODELS:
        module = _build_transformers_model(model_name)
        side = 224
    else:
        module = timm.create_model(model_name)
        side = module.pretrained_cfg["input_size"][-1]
    _randomize_constant_weights(module)
    return module.eval().requires_grad_(False), (side, side, 3)


def _translate_module(module: Any, input_shape: tuple[int, ...]) -> tuple[uapjax.Classifier, float]:
    """Return the translated model, and the seconds that the translation took."""
    start = time.perf_counter()
    model = uapjax.Encoder.from_torch(module, input_shape)
    return model, time.perf_counter() - start


def survey_families(run: BenchmarkRun) -> None:
    """Translate each model, which checks its outputs and gradient. Then compare on a new image."""
    import torch

    from uapjax.backend.pytorch.modules import select_output_tensor

    for model_name in run.get_model_names(*_TIMM_MODELS.split(), *_TRANSFORMERS_MODELS):
        module, input_shape = _build_random_module(model_name)
        model, seconds = _translate_module(module, input_shape)
        images = np.random.default_rng(1).random((1, *input_shape), np.float32)
        expected = select_output_tensor(
            module(torch.tensor(images).permute(0, 3, 1, 2).contiguous())
        ).numpy()
        relative_error = np.abs(model(images) - expected).max() / np.abs(expected).max()
        run.record_row(
            model=model_name,
            translated=model.params is not None,
            error=float(relative_error),
            seconds=seconds,
        )
        jax.clear_caches()


def _loop_input_gradient(classifier: uapjax.Classifier, batches: list[jax.Array]) -> list[Any]:
    """Differentiate each batch in a separate jitted call."""
    compute_gradient = jax.jit(compute_input_gradient)
    return [compute_gradient(classifier, batch).block_until_ready() for batch in batches]


def time_input_gradient(run: BenchmarkRun) -> None:
    """Time translated models against PyTorch, with each side at its best batch size.

    "alone" is one jitted call for each batch, and "loop" is one loop on the device.
    """
    import torch
    from benchmarks import torch_models

    for model_name in run.get_model_names(*_BATCH_SIZES):
        module, input_shape = _build_random_module(model_name)
        batch_sizes = _BATCH_SIZES.get(model_name, _DEFAULT_BATCH_SIZES)
        classifier, translation_seconds = _translate_module(module, input_shape)
        prepared = classifier.prepare()
        images = np.random.default_rng(0).random((batch_sizes[-1], *input_shape), np.float32)
        workloads: dict[Any, Workload] = {}
        # JAX compiles each batch size separately, so it runs only the two likeliest to be best.
        for batch_size in batch_sizes[:2]:
            batch_list = list(split_batches(images, batch_size))
            workloads["alone", batch_size] = partial(_loop_input_gradient, prepared, batch_list)
        for batch_size in batch_sizes[1:3]:
            batches = split_batches(images, batch_size)
            workloads["loop", batch_size] = partial(map_input_gradient, prepared, batches)
        module = module.to(torch_models.DEVICE, memory_format=torch.channels_last)
        tensor = torch_models.convert_to_tensor(images)
        for batch_size in batch_sizes:
            workloads["PyTorch", batch_size] = partial(
                torch_models.compute_input_gradients, module, tensor, batch_size
            )
        with torch_models.disable_tf32():
            times = measure_min_times(workloads, 2)

        torch_ms, torch_batch_size = get_best_time(times, "PyTorch", len(images))
        for variant in ("alone", "loop"):
            ms, batch_size = get_best_time(times, variant, len(images))
            run.record_row(
                model=model_name,
                way=variant,
                ms=ms,
                batch=batch_size,
                torch_ms=torch_ms,
                torch_batch=torch_batch_size,
                ratio=torch_ms / ms,
                translation_seconds=translation_seconds,
            )


def compare_with_builtin(run: BenchmarkRun) -> None:
    """Time a translated model against the built-in architecture. Below 1 is slower."""
    from benchmarks import torch_models

    for model_name in run.get_model_names("resnet18"):
        builtin = run.load_model(model_name)
        module = torch_models.load_pretrained(run.resolve_model(model_name))
        translated, _ = _translate_module(module, builtin.input_shape)
        images = run.load_repeated_images(model_name, 16)
        batches = split_batches(images, 4)
        workloads = {
            "builtin": partial(map_input_gradient, builtin.prepare(), batches),
            "translated": partial(map_input_gradient, translated.prepare(), batches),
        }
        times = measure_min_times(workloads)
        run.record_row(
            model=model_name,
            ms=1000 * times["translated"] / len(images),
            ratio=times["builtin"] / times["translated"],
        )
