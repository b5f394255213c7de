"""Compare a classifier with a reference PyTorch function of NCHW pixels."""

import jax
import numpy as np

from tests.helpers import compute_relative_error

# In a large network, some ReLU inputs are within rounding error of zero and change sign, so
# PyTorch's own float32 gradient differs from its float64 gradient by up to 1e-2.
LARGE_NETWORK_GRADIENT_TOLERANCE = 3e-2


def assert_matches(classifier, reference, images, gradient_tolerance=1e-3):
    """Assert that the outputs and input gradients of `classifier` match those of `reference`."""
    import torch

    inputs = torch.tensor(images).permute(0, 3, 1, 2).requires_grad_()
    expected_logits = reference(inputs)
    cotangent = np.random.default_rng(0).normal(size=expected_logits.shape).astype(np.float32)
    expected_logits.backward(torch.tensor(cotangent))

    @jax.jit
    def compute_logits_and_gradients(classifier, images):
        logits, pullback = jax.vjp(classifier, images)
        return logits, pullback(cotangent)[0]

    logits, gradients = compute_logits_and_gradients(classifier, images)
    assert compute_relative_error(logits, expected_logits.detach().numpy()) < 1e-4
    errors = map(compute_relative_error, gradients, inputs.grad.permute(0, 2, 3, 1).numpy())
    assert np.median(list(errors)) < gradient_tolerance


def assert_outputs_match(classifier, reference, images):
    import torch

    with torch.no_grad():
        expected = reference(torch.tensor(images).permute(0, 3, 1, 2))
    assert compute_relative_error(classifier(images), expected.numpy()) < 1e-4


def make_reference(module, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)):
    """Return a function that normalizes its input and runs `module` in inference mode."""
    from torchvision.transforms.functional import normalize

    module.eval().requires_grad_(False)

    def run_module(pixels):
        outputs = module(normalize(pixels, mean, std))
        return getattr(outputs, "logits", outputs)

    return run_module


def randomize_weights(module):
    """Seed the convolutions of `module`, and make its batch norms differ from the identity."""
    import torch

    torch.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(layer.weight, 0.3, 0.9)
            torch.nn.init.uniform_(layer.bias, -0.2, 0.2)
            torch.nn.init.uniform_(layer.running_mean, -0.2, 0.2)
            torch.nn.init.uniform_(layer.running_var, 0.8, 1.5)
    return module


def save_safetensors(module, path):
    from safetensors.torch import save_file

    save_file(module.state_dict(), path)
    return path
