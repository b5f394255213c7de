"""The peers' attacks: Foolbox's DeepFool, ART's universal attack and the classic recipe."""

from typing import Any

import numpy as np
import torch
from benchmarks.torch_models import DEVICE, convert_to_tensor


def run_foolbox_deepfool(
    module: Any, images: np.ndarray, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the L2 norm of each image's perturbation, and whether the attack succeeded on it."""
    import foolbox

    model = foolbox.PyTorchModel(module, bounds=(0, 1), device=DEVICE)
    attack = foolbox.attacks.L2DeepFoolAttack(steps=50, candidates=10, overshoot=0.02)
    norms = []
    successes = []
    for batch in convert_to_tensor(images).split(batch_size):
        _, attacked, success = attack(model, batch, module(batch).argmax(1), epsilons=None)
        norms.append((attacked - batch).flatten(1).norm(dim=1))
        successes.append(success)
    return torch.cat(norms).cpu().numpy(), torch.cat(successes).cpu().numpy()


def run_art_epoch(module: Any, images: np.ndarray, radius: float, class_count: int) -> np.ndarray:
    """Return the (H, W, C) perturbation after one epoch of ART's universal attack.

    DeepFool has the settings of the 2017 paper.
    """
    from art.attacks.evasion import UniversalPerturbation
    from art.estimators.classification import PyTorchClassifier

    nchw_images = images.transpose(0, 3, 1, 2)
    model = PyTorchClassifier(
        module, torch.nn.CrossEntropyLoss(), nchw_images.shape[1:], class_count, clip_values=(0, 1)
    )
    deepfool_settings = {"max_iter": 10, "epsilon": 0.02, "nb_grads": 10, "verbose": False}
    attack = UniversalPerturbation(
        model, "deepfool", deepfool_settings, max_iter=1, eps=radius, norm=np.inf, verbose=False
    )
    attack.generate(nchw_images)
    return np.asarray(attack.noise, np.float32)[0].transpose(1, 2, 0)


class ClassicRecipe:
    """Adam at 0.05 on -cross-entropy + 0.01·Σv², with v clipped to `radius` after each step."""

    def __init__(self, module: Any, shape: tuple[int, ...], radius: float) -> None:
        self.module = module
        self.radius = radius
        self.delta = convert_to_tensor(np.zeros((1, *shape), np.float32)).requires_grad_()
        self.optimizer = torch.optim.Adam([self.delta], lr=0.05)

    def step(self, images: Any, labels: Any) -> None:
        logits = self.module((images + self.delta).clamp(0, 1)).float()
        loss = 0.01 * self.delta.square().sum() - torch.nn.functional.cross_entropy(logits, labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.delta.data.clamp_(-self.radius, self.radius)
