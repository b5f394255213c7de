"""The flags that name a perturbation's file and its units."""

import dataclasses

import tyro

import uapjax


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerturbationFile:
    """The flags that `evaluate` and `apply` share."""

    file: tyro.conf.Positional[str]
    """A run's directory, or a NumPy, MATLAB, safetensors, PyTorch or Flax file."""
    scale: float | None = None
    """255 for a file whose pixel values range from 0 to 255."""
    std: str | None = None
    """For normalised units: the standard deviations as R,G,B, MEAN:STD, or a name like imagenet."""
    bgr: bool = False
    """The file's channels are in the order blue, green, red."""
    patch: bool = False
    """The file is from another tool, and contains the pixels of a patch."""
    tanh: bool = False
    """The patch's pixels are (tanh(values) + 1) / 2."""

    def load_perturbation(self) -> "uapjax.Perturbation":
        return uapjax.load_perturbation(
            self.file, self.scale, std=self.std, bgr=self.bgr, patch=self.patch, tanh=self.tanh
        )
