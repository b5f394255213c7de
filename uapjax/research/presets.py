"""The flags that all experiment scripts have, and the presets of their defaults."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from uapjax.research.settings import AttackSettings, Cluster, make_attack_settings

_CIFAR_WEIGHTS = (
    "resnet20.th",
    "resnet32.th",
    "resnet56.th",
    "PreActResNet.ckpt",
    "DenseNet.ckpt",
    "GoogleNet.ckpt",
)
_PAPER_WEIGHTS = ("googlenet.safetensors", "imagenet-vgg-f.mat", "imagenet-caffe-ref.mat")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExperimentConfig:
    """`--preset smoke|mnist|cifar|imagenet-small|paper` sets the defaults of these flags."""

    out: str = "out"
    """The output directory. Scripts with the same one share their perturbations and scores."""
    models: tuple[str, ...]
    """The models. An experiment on one model uses the first."""
    data: str
    """The images to fit on."""
    held_out: str
    """The images to evaluate on; if empty, the test split of --data."""
    num_images: int | None
    """The size of the class-balanced subset of --data to fit on; None for all images."""
    held_out_images: int | None = None
    """The size of the class-balanced subset of --held-out; None for all images."""
    l2_eps: str
    """The radius of the runs in the L2 ball."""
    l2_passes: int | None = None
    """The maximum number of epochs in the L2 ball, where the paper's algorithm converges sooner."""
    seeds: tuple[int, ...] = (0,)
    """The experiment is repeated with each seed."""
    settings: AttackSettings
    cluster: Cluster = Cluster()


def _find_cifar_weights(file_name: str, data_directory: Path, weights_directory: Path) -> str:
    """Return the file's path in cifar10/weights if it exists there, else in `weights_directory`."""
    path = data_directory / "cifar10/weights" / file_name
    return str(path if path.exists() else weights_directory / file_name)


def get_presets() -> dict[str, dict[str, Any]]:
    """Return the values of `ExperimentConfig` for each preset name."""
    data = Path(os.environ.get("UAPJAX_DATA", "data"))
    weights = Path(os.environ.get("UAPJAX_WEIGHTS", "weights"))
    mnist = str(data / "mnist")
    return {
        "smoke": {
            "models": ("lenet", "fc"),
            "data": "builtin:digits",
            "held_out": "builtin:digits",
            "num_images": 32,
            "held_out_images": 200,
            "l2_eps": "4",
            "seeds": (0, 1),
            "settings": make_attack_settings("deepfool", "0.3", max_passes=1),
        },
        "mnist": {
            "models": tuple(f"{name}@{mnist}" for name in ("lenet", "fc", "strided")),
            "data": mnist,
            "held_out": mnist,
            "num_images": 1000,
            "l2_eps": "4",
            "seeds": (0, 1, 2),
            "settings": make_attack_settings("deepfool", "0.3", max_passes=5),
        },
        "cifar": {
            "models": tuple(_find_cifar_weights(name, data, weights) for name in _CIFAR_WEIGHTS),
            "data": str(data / "cifar10"),
            "held_out": "",
            "num_images": 2000,
            "held_out_images": 5000,
            "l2_eps": "286/255",  # per pixel, this equals the paper's 2000/255 at 224 by 224
            "l2_passes": 4,
            "seeds": (0, 1, 2),
            "settings": make_attack_settings("deepfool", "10/255", max_passes=12, screen=True),
        },
        "imagenet-small": {
            "models": ("resnet18",),
            "data": str(data / "imagenet/fit"),
            "held_out": str(data / "imagenet/test"),
            "num_images": None,
            "l2_eps": "2000/255",
            "seeds": (0, 1),
            "settings": make_attack_settings("fast-deepfool", "10/255"),
        },
        "paper": {
            "models": (
                *(str(weights / name) for name in _PAPER_WEIGHTS),
                *("vgg16", "vgg19", "resnet152"),
            ),
            "data": str(data / "imagenet/train"),
            "held_out": str(data / "imagenet/val"),
            "num_images": 10_000,
            "held_out_images": 50_000,
            "l2_eps": "2000/255",
            "settings": make_attack_settings("deepfool", "10/255"),
        },
    }
