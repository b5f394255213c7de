"""uapjax's attacks as PyTorch loops, which take the same steps on the same kinds of image."""

import math
from collections.abc import Callable
from typing import Any

import torch
from benchmarks.torch_models import DEVICE, predict_labels, synchronize_device
from benchmarks.torch_transforms import augment_images, identity, sample_uniform
from torch.nn import functional

ImageTransform = Callable[[Any], Any]
_MAX_DEEPFOOL_STEPS = 10


def _add_tile(images: Any, tile: Any) -> Any:
    return (images + tile.repeat(1, *(side // 32 for side in images.shape[2:]))).clamp(0, 1)


def _paste_patch(images: Any, patch: Any) -> Any:
    images = images.clone()
    size = patch.shape[-1]
    positions = torch.randint(images.shape[-1] - size + 1, (len(images), 2)).tolist()
    for index, (top, left) in enumerate(positions):
        images[index, :, top : top + size, left : left + size] = patch
    return images


def run_projected_noise(
    module: Any,
    images: Any,
    gradient_count: int,
    batch_size: int,
    *,
    augment: ImageTransform = augment_images,
    through: ImageTransform = identity,
    patch_target: int | None = None,
    should_relabel: bool = False,
    is_encoder: bool = False,
) -> Any:
    """Optimise a 32-pixel tile at L∞ 10/255, or a 32-pixel patch, with Adam.

    Args:
        module: The model.
        images: (N, C, H, W) fit images.
        gradient_count: The total number of image gradients.
        batch_size: The number of images in a step.
        augment: Applied to each batch before the perturbation.
        through: Applied to each batch after the perturbation.
        patch_target: The target class of a patch; None for an untargeted tile.
        should_relabel: Predict the clean labels of each augmented batch, not once for all images.
        is_encoder: Minimise the cosine with the clean embeddings.

    Returns:
        The (3, 32, 32) tile or patch.
    """
    is_patch = patch_target is not None
    apply_delta = _paste_patch if is_patch else _add_tile
    low = 0 if is_patch else -10 / 255
    high = 1 if is_patch else 10 / 255
    step_count = gradient_count // batch_size
    delta = (low + (high - low) * sample_uniform(3, 32, 32)).requires_grad_()
    optimizer = torch.optim.Adam([delta], (high - low) / 2, (0.5, 0.999))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    if patch_target is not None:
        labels = torch.full((len(images),), patch_target, device=DEVICE)
    elif not should_relabel:
        labels = predict_labels(module, images, batch_size)
    for indices in torch.randint(len(images), (step_count, batch_size)):
        batch = augment(images[indices])
        outputs = module(through(apply_delta(batch, delta))).float()
        if is_encoder:
            loss = functional.cosine_similarity(outputs, module(batch).float()).mean()
        else:
            batch_labels = module(through(batch)).argmax(1) if should_relabel else labels[indices]
            loss = functional.cross_entropy(outputs, batch_labels) * (1 if is_patch else -1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        delta.data.clamp_(low, high)
    synchronize_device()
    return delta.detach()


class DefaultAttack:
    """The steps of the default `ProjectedNoise` on a GPU, without host synchronisation.

    With `is_compiled`, the augmentation, the model and the loss are one program under CUDA graphs.
    """

    def __init__(self, module: Any, images: Any, batch_size: int, is_compiled: bool) -> None:
        self.images = images
        self.batch_size = batch_size
        with torch.no_grad():
            self.labels = predict_labels(module, images, batch_size)

        def compute_loss(images: Any, labels: Any, tile: Any) -> Any:
            logits = module(_add_tile(augment_images(images), tile)).float()
            return -functional.cross_entropy(logits, labels)

        self.compute_loss = torch.compile(
            compute_loss, mode="reduce-overhead", dynamic=False, disable=not is_compiled
        )

    def run_steps(self, step_count: int, radius: float) -> Any:
        tile = torch.zeros(3, 32, 32, device=DEVICE, requires_grad=True)
        optimizer = torch.optim.Adam([tile], radius, (0.5, 0.999), fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
        batches = torch.randint(len(self.images), (step_count, self.batch_size), device=DEVICE)
        for indices in batches:
            optimizer.zero_grad()
            self.compute_loss(self.images[indices], self.labels[indices], tile).backward()
            optimizer.step()
            schedule.step()
            tile.data.clamp_(-radius, radius)
        synchronize_device()
        return tile.detach()


def _run_deepfool(module: Any, image: Any, original_label: int) -> Any:
    """Return DeepFool's perturbation, with its authors' settings.

    It is zero if the prediction already differs from `original_label`, or if the search fails.
    """
    perturbation = torch.zeros_like(image)
    candidate_classes = None
    for step_index in range(_MAX_DEEPFOOL_STEPS + 1):
        point = (image + perturbation).clamp(0, 1).requires_grad_()
        logits = module(point)[0]
        if logits.argmax() != original_label:
            return perturbation
        if step_index == _MAX_DEEPFOOL_STEPS:
            break
        if candidate_classes is None:
            candidate_classes = logits.topk(10).indices[1:]
        min_distance = math.inf
        for logit_difference in logits[candidate_classes] - logits[original_label]:
            (normal,) = torch.autograd.grad(logit_difference, point, retain_graph=True)
            distance = (abs(logit_difference.item()) + 1e-4) / normal.norm()
            if distance < min_distance:
                min_distance = distance
                direction = normal / normal.norm()
        perturbation += 1.02 * min_distance * direction
    return torch.zeros_like(image)


def run_universal_deepfool(
    module: Any, images: Any, radius: float, goal: float, max_epochs: int
) -> tuple[Any, int]:
    """Run the 2017 paper's algorithm. Return the (1, C, H, W) perturbation and the epoch count."""

    def predict_attacked_labels(delta: Any) -> Any:
        return torch.cat([module((x + delta).clamp(0, 1)).argmax(1) for x in images.split(64)])

    delta = torch.zeros_like(images[:1])
    labels = predict_attacked_labels(delta)
    torch.manual_seed(0)
    for epoch_count in range(1, max_epochs + 1):  # noqa: B007
        for index in torch.randperm(len(images)).tolist():
            delta += _run_deepfool(module, images[index] + delta, int(labels[index]))
            delta.clamp_(-radius, radius)
        if (predict_attacked_labels(delta) != labels).float().mean() >= goal:
            break
    synchronize_device()
    return delta, epoch_count
