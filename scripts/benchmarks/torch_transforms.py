"""uapjax's augmentation, synthetic images and differentiable JPEG in PyTorch, on NCHW batches."""

from typing import Any

import torch
from benchmarks.torch_models import DEVICE
from torch.nn import functional

from uapjax.core.transforms import jpeg

_BINOMIAL_FILTER = torch.tensor([0.25, 0.5, 0.25], device=DEVICE)
_BLUR_KERNEL = _BINOMIAL_FILTER.outer(_BINOMIAL_FILTER).repeat(3, 1, 1, 1)


def sample_uniform(*shape: int) -> Any:
    return torch.rand(shape, device=DEVICE)


def identity(images: Any) -> Any:
    return images


def augment_images(images: Any) -> Any:
    """Apply a random zoom, flip, sharpening and contrast gain, as `views.random_view` does."""
    zoom, top, left, flip, sharpening, contrast = sample_uniform(6, len(images))
    scale = 1.4 ** (2 * zoom - 1)
    zero = torch.zeros_like(zoom)
    x_offset = (2 * left - 1) * (1 - scale)
    y_offset = (2 * top - 1) * (1 - scale)
    matrices = torch.stack([scale * (flip - 0.5).sign(), zero, x_offset, zero, scale, y_offset], 1)
    grid = functional.affine_grid(matrices.view(-1, 2, 3), images.shape, align_corners=False)
    images = functional.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    blurred = functional.conv2d(images, _BLUR_KERNEL, padding=1, groups=3)
    images = images + 3 * sharpening.view(-1, 1, 1, 1) * (images - blurred)
    return (0.5 + (images - 0.5) * (1 + contrast.view(-1, 1, 1, 1) / 2)).clamp(0, 1)


def _sample_fractal_noise(side: int, exponent: float) -> Any:
    """Return (side, side) noise of unit variance, with amplitude 1 / frequency**exponent."""
    frequencies = torch.fft.fftfreq(side)[:, None].hypot(torch.fft.rfftfreq(side)).to(DEVICE)
    spectrum = torch.fft.rfft2(torch.randn(side, side, device=DEVICE))
    noise = torch.fft.irfft2(spectrum * (frequencies**-exponent).nan_to_num(posinf=0))
    return noise / noise.std()


def sample_dead_leaves(images: Any) -> Any:
    """Return dead-leaves images (overlapping textured disks) with the shape of `images`."""
    side = images.shape[-1]
    coordinates = torch.arange(side, device=DEVICE) / side
    samples = []
    for _ in images:
        center_y, center_x, size, texture_strength = sample_uniform(4, 32)
        tones = sample_uniform(32, 4)
        y = coordinates[:, None] + 0.2 * _sample_fractal_noise(side, 2)
        x = coordinates + 0.2 * _sample_fractal_noise(side, 2)
        disk_indices = torch.zeros_like(y, dtype=torch.long)
        for index, radius in enumerate(0.6 / 12 ** size.sort().values):
            is_covered = (y - center_y[index]).hypot(x - center_x[index]) < radius
            disk_indices.masked_fill_(is_covered, index)
        colors = tones[:, :1] + 0.3 * (tones[:, 1:] - 0.5)
        texture = texture_strength[disk_indices] ** 2 / 4 * _sample_fractal_noise(side, 1)
        samples.append(colors[disk_indices] + texture[..., None])
    return torch.stack(samples).clamp(0, 1).permute(0, 3, 1, 2)


def apply_differentiable_jpeg(images: Any) -> Any:
    """Apply JPEG at quality 75, with a surrogate gradient for the rounding."""
    dct = torch.tensor(jpeg._DCT, device=DEVICE)
    to_ycbcr = torch.tensor(jpeg._TO_YCBCR, device=DEVICE)
    quantization_tables = torch.tensor(jpeg._get_quantization_steps(75), device=DEVICE)

    def quantize_planes(planes: Any, table: Any) -> Any:
        levels = dct @ planes.unfold(2, 8, 8).unfold(3, 8, 8) @ dct.T / table
        rounded = levels.detach().round()
        surrogate = 0.2 * levels + (levels - rounded) ** 3
        blocks = dct.T @ ((rounded + surrogate - surrogate.detach()) * table) @ dct
        return blocks.transpose(3, 4).reshape(planes.shape)

    luma, chroma = torch.einsum("kc,nchw->nkhw", to_ycbcr, images - 0.5).split([1, 2], 1)
    chroma = quantize_planes(functional.avg_pool2d(chroma, 2), quantization_tables[1])
    chroma = functional.interpolate(chroma, scale_factor=2, mode="bilinear")
    planes = torch.cat([quantize_planes(luma, quantization_tables[0]), chroma], 1)
    return (torch.einsum("ck,nkhw->nchw", to_ycbcr.inverse(), planes) + 0.5).clamp(0, 1)
