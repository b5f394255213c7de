"""The benchmarks' models in PyTorch, in their fastest configuration: frozen and channels-last."""

import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BATCH_SIZES = [2**exponent for exponent in range(11 if DEVICE.type == "cuda" else 7)]
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
torch.backends.cudnn.benchmark = True


def disable_tf32() -> Any:
    """Return a context for timings at equal precision. Outside it, convolutions may use TF32."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False)


def convert_to_tensor(images: np.ndarray) -> Any:
    """Return NHWC `images` as a tensor on the device, with NCHW shape and NHWC memory layout."""
    return torch.tensor(images, device=DEVICE).permute(0, 3, 1, 2)


def synchronize_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def predict_labels(module: Any, images: Any, batch_size: int) -> Any:
    return torch.cat([module(batch).argmax(1) for batch in images.split(batch_size)])


def compute_input_gradients(module: Any, images: Any, batch_size: int) -> None:
    """Run a forward and a backward pass on each batch, and discard the gradients."""
    for batch in images.split(batch_size):
        module(batch.detach().requires_grad_())[:, 0].sum().backward()
    synchronize_device()


class NormalizedNetwork(nn.Module):
    """Maps pixels in [0, 1] to the logits or embeddings of `network`, in the network's dtype."""

    def __init__(self, network: Any, mean: Any, std: Any) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor(mean).reshape(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).reshape(-1, 1, 1))

    def forward(self, images: Any) -> Any:
        dtype = next(self.network.parameters()).dtype
        images = ((images - self.mean) / self.std).to(dtype)
        outputs = self.network(images.contiguous(memory_format=torch.channels_last))
        return getattr(outputs, "logits", getattr(outputs, "pooler_output", outputs))


def _freeze_module(module: Any) -> Any:
    module = module.eval().requires_grad_(False)
    return module.to(DEVICE, torch.float32).to(memory_format=torch.channels_last)


class _CifarBlock(nn.Module):
    """A residual block whose shortcut subsamples and zero-pads when the channel count doubles."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.bn2 = nn.BatchNorm2d(out_channels)

    def forward(self, x: Any) -> Any:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        padding = (y.shape[1] - x.shape[1]) // 2
        if padding:
            x = nn.functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, padding, padding))
        return (y + x).relu_()


def _load_cifar_resnet(path: str) -> Any:
    """Load one of Idelbayev's checkpoints."""
    # This imports JAX, which must not count towards the time of torch_classic.py.
    from uapjax.data.torch_files import read_torch

    state_dict = {
        name.removeprefix("module."): torch.as_tensor(value)
        for name, value in read_torch(path, path)["state_dict"].items()
    }
    block_count = sum(
        name.startswith("layer1.") and name.endswith("conv1.weight") for name in state_dict
    )
    layers: OrderedDict[str, Any] = OrderedDict(
        conv1=nn.Conv2d(3, 16, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(16), relu=nn.ReLU(True)
    )
    for stage, (in_channels, channels) in enumerate(((16, 16), (16, 32), (32, 64)), start=1):
        blocks = [_CifarBlock(in_channels, channels)]
        blocks += [_CifarBlock(channels, channels) for _ in range(block_count - 1)]
        layers[f"layer{stage}"] = nn.Sequential(*blocks)
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), linear=nn.Linear(64, 10))
    network = nn.Sequential(layers)
    network.load_state_dict(state_dict)
    return NormalizedNetwork(network, _IMAGENET_MEAN, _IMAGENET_STD)


def _load_hub_model(directory: str) -> Any:
    """Load a timm model, a transformers ViT classifier or a transformers encoder."""
    config = json.loads(Path(directory, "config.json").read_text())
    if "architecture" in config:
        import timm

        network = timm.create_model(f"local-dir:{directory}", pretrained=True)
        preprocessing = network.pretrained_cfg
        return NormalizedNetwork(network, preprocessing["mean"], preprocessing["std"])

    from transformers import AutoModel, ViTForImageClassification

    if "id2label" in config:
        network = ViTForImageClassification.from_pretrained(directory)
        return NormalizedNetwork(network, (0.5,), (0.5,))
    return NormalizedNetwork(AutoModel.from_pretrained(directory), _IMAGENET_MEAN, _IMAGENET_STD)


def load_pretrained(path: str) -> Any:
    """Load the model at `path`: a CIFAR-10 checkpoint (.th) or a hub model's directory."""
    load_module = _load_cifar_resnet if path.endswith(".th") else _load_hub_model
    return _freeze_module(load_module(path))


def build_lenet(nnx_state: Any) -> Any:
    """Return LeNet with the weights of `nnx_state`."""
    layers = {
        "conv1": nn.Conv2d(1, 20, 5),
        "conv2": nn.Conv2d(20, 50, 5),
        "hidden": nn.Linear(800, 500),
        "head": nn.Linear(500, 10),
    }
    for name, layer in layers.items():
        kernel = np.array(nnx_state[name]["kernel"][...])
        bias = np.array(nnx_state[name]["bias"][...])
        if name == "hidden":  # PyTorch flattens in CHW order, and NNX in HWC order.
            kernel = kernel.reshape(4, 4, 50, -1).transpose(2, 0, 1, 3).reshape(800, -1)
        kernel = kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
        layer.load_state_dict({"weight": torch.tensor(kernel), "bias": torch.tensor(bias)})
    conv1, conv2, hidden, head = layers.values()
    features = [conv1, nn.ReLU(), nn.MaxPool2d(2), conv2, nn.ReLU(), nn.MaxPool2d(2)]
    return _freeze_module(nn.Sequential(*features, nn.Flatten(), hidden, nn.ReLU(), head))
