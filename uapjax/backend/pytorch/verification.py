"""Verify that a translation has the same outputs and input gradients as its PyTorch module."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from uapjax.backend.pytorch.errors import TranslationError
from uapjax.backend.pytorch.graph import AtenGraph, Weights
from uapjax.backend.pytorch.modules import compute_input_gradient, get_device, run_module

_NOISE_IMAGE_COUNT = 2  # these come first
# Relative L2 errors. On flat images many units are near a kink, and switch with any rounding.
_TOLERANCES = {
    "outputs": 1e-4,
    "input gradients": 1e-3,
    "input gradients on flat or saturated images": 5e-2,
}
_NOISE_STD = 1e-6  # pixel noise that models the float32 rounding error of all layers
_NOISE_ERROR_FACTOR = 10  # a tolerance may rise to this multiple of the effect of that noise,
_MAX_TOLERANCES = (1e-2, 1e-1, 5e-2)  # up to these values
_BATCH_SIZES = (1, 2, 3, 4, 8, 16, 33, 64, 128)
_MAX_BATCH_VALUES = 2**19  # in a batch, to limit the time on large images
_BATCH_TOLERANCE = 1e-3


def make_test_images(input_shape: Sequence[int]) -> np.ndarray:
    """Return two images of noise, a black, a white and a grey one, and one of saturated noise."""
    noise = np.random.default_rng(0).random((_NOISE_IMAGE_COUNT + 1, *input_shape), np.float32)
    flat_images = [np.full(input_shape, value, np.float32) for value in (0, 1, 0.5)]
    return np.stack([*noise[:-1], *flat_images, noise[-1].round()])


def convert_to_nchw_tensor(module: Any, images: np.ndarray) -> Any:
    """Convert NHWC `images` to a contiguous NCHW tensor on the device of `module`."""
    return torch.tensor(images, device=get_device(module)).permute(0, 3, 1, 2).contiguous()


def compute_reference(module: Any, images: np.ndarray) -> list[np.ndarray]:
    """Return PyTorch's outputs, and the NHWC input gradient for a fixed random cotangent.

    Raises:
        TranslationError: `module` customises its gradient. A trace would lose that, and comparing
            gradients does not detect a customisation that affects only some images.
    """
    inputs = convert_to_nchw_tensor(module, images).requires_grad_()
    with _HookDetector():
        outputs = run_module(module, inputs, requires_grad=True)
    _reject_custom_gradients(module, outputs)
    gradient = compute_input_gradient(outputs, inputs, _make_cotangent(outputs.shape))
    return [x.detach().float().cpu().numpy() for x in (outputs, gradient.permute(0, 2, 3, 1))]


def verify_translation(
    graph: AtenGraph, weights: Weights, module: Any, images: np.ndarray, expected: list[np.ndarray]
) -> None:
    """Raise `TranslationError` unless `graph` reproduces `expected`, from `compute_reference`."""
    actual = _run_translation(graph, weights, images, _make_cotangent(expected[0].shape))
    has_max_pool = any("max_pool" in step.operator for step in graph.steps)
    errors = _compute_errors(actual, expected, has_max_pool)
    tolerances = np.array(list(_TOLERANCES.values()))
    if not (errors <= tolerances).all():  # some networks amplify rounding errors, in PyTorch too
        noise = _NOISE_STD * np.random.default_rng(1).standard_normal(images.shape, np.float32)
        noisy_results = compute_reference(module, np.clip(images + noise, 0, 1))
        noise_errors = np.nan_to_num(_compute_errors(noisy_results, expected, has_max_pool))
        tolerances = np.clip(_NOISE_ERROR_FACTOR * noise_errors, tolerances, _MAX_TOLERANCES)
    for quantity, error, tolerance in zip(_TOLERANCES, errors, tolerances, strict=True):
        if not error <= tolerance:  # also true for NaN
            raise TranslationError(
                f"its {quantity} differ from PyTorch's by {error:.1g} (tolerance {tolerance:.1g})"
            )


def verify_batch_sizes(module: Any, images: np.ndarray, expected_outputs: np.ndarray) -> None:
    """Raise `TranslationError` if `module` computes another function at some batch size.

    A trace follows one branch on the batch size, and a translation then takes it at every size.
    """
    scale = np.linalg.norm(np.nan_to_num(expected_outputs[0], posinf=0, neginf=0))
    for batch_size in _BATCH_SIZES:
        if batch_size > 1 and batch_size * images[0].size > _MAX_BATCH_VALUES:
            break
        inputs = convert_to_nchw_tensor(module, images[np.arange(batch_size) % len(images)])
        try:
            outputs = run_module(module, inputs, requires_grad=False).cpu().numpy()
        except (
            RuntimeError,
            IndexError,
        ):  # `squeeze()` drops a batch of one; a translation keeps it
            continue
        first_output = outputs.reshape(batch_size, -1)[0]
        if first_output.size != expected_outputs[0].size or not np.allclose(
            first_output, expected_outputs[0].ravel(), 0, _BATCH_TOLERANCE * scale, equal_nan=True
        ):
            raise TranslationError(f"its outputs change at a batch size of {batch_size}")


class _HookDetector(torch.overrides.TorchFunctionMode):
    """A context in which `Tensor.register_hook` raises `TranslationError`."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.register_hook:
            raise TranslationError("it registers a backward hook on a tensor")
        return function(*args, **kwargs or {})


def _reject_custom_gradients(module: Any, outputs: Any) -> None:
    """Raise `TranslationError` for a module's backward hook or a custom `autograd.Function`."""
    if any(layer._backward_hooks or layer._backward_pre_hooks for layer in module.modules()):
        raise TranslationError("a submodule has a backward hook")
    visited_nodes = {None}
    pending_nodes = [outputs.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise TranslationError(f"it defines its own gradient in {node.name()}")
        if node not in visited_nodes:
            visited_nodes.add(node)
            pending_nodes += [parent for parent, _ in node.next_functions]


def _make_cotangent(shape: Sequence[int]) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(tuple(shape), np.float32)


def _run_translation(graph: AtenGraph, *args: Any) -> tuple[Any, Any]:
    """Return the outputs and the input gradient, for `args` of (weights, images, cotangent)."""

    @jax.jit
    @jax.default_matmul_precision("highest")
    def run_both_passes(weights: Weights, images: Any, cotangent: Any) -> tuple[Any, Any]:
        outputs, pullback = jax.vjp(partial(graph, weights), images)
        return outputs, pullback(cotangent.astype(outputs.dtype))[0]

    lowered = run_both_passes.lower(*args)
    options = {"xla_backend_optimization_level": 0}  # it runs once, so minimise the compile time
    try:
        return lowered.compile(options | {"xla_cpu_use_fusion_emitters": False})(*args)
    except jax.errors.JaxRuntimeError:  # some XLA versions do not have that option
        return lowered.compile(options)(*args)


def _compute_errors(
    actual: Sequence[Any], expected: Sequence[np.ndarray], has_max_pool: bool
) -> np.ndarray:
    """Return the relative errors that `_TOLERANCES` lists.

    For the noise images the smaller gradient error counts, because one ReLU input close to zero can
    change the gradient of one image.
    """
    output_errors = _compute_row_errors(_subtract(actual[0], expected[0]), expected[0])
    difference = _subtract(actual[1], expected[1])
    gradient_errors = _compute_row_errors(difference, expected[1])
    flat_errors = gradient_errors
    if has_max_pool:  # rounding selects among equal inputs, which moves a gradient but not its sum
        sum_errors = _compute_row_errors(difference.sum(axis=(1, 2)), expected[1])
        flat_errors = np.minimum(sum_errors, gradient_errors)
    return np.array(
        [
            output_errors.max(),
            gradient_errors[:_NOISE_IMAGE_COUNT].min(),
            flat_errors[_NOISE_IMAGE_COUNT:].max(),
        ]
    )


def _subtract(actual: Any, expected: np.ndarray) -> np.ndarray:
    """Return the difference in float64. It is 0 where neither value is finite."""
    actual = np.asarray(actual, np.float64)
    is_compared = np.isfinite(actual) | np.isfinite(expected)
    return np.subtract(actual, expected, out=np.zeros_like(actual), where=is_compared)


def _compute_row_errors(difference: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each row's norm, relative to its own `expected` or to any larger one of noise."""
    finite_rows = np.nan_to_num(expected, posinf=0, neginf=0).astype(np.float64)
    norms = np.linalg.norm(finite_rows.reshape(len(expected), -1), axis=1)
    scales = np.maximum(norms, max(norms[:_NOISE_IMAGE_COUNT].mean(), 1e-30))
    return np.linalg.norm(difference.reshape(len(expected), -1), axis=1) / scales
