"""A PyTorch module as a differentiable JAX function, which PyTorch runs through host callbacks."""

import hashlib
import threading
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from uapjax.backend.pytorch.modules import (
    compute_input_gradient,
    copy_for_inference,
    get_device,
    run_module,
)
from uapjax.errors import InputError


class TorchApply:
    """`apply(params, images)` for a frozen copy of `module`, which stays on its PyTorch device.

    The autograd graph of the last forward pass is cached, so the backward pass does not repeat it.
    """

    def __init__(self, module: Any) -> None:
        self.module = copy_for_inference(module).requires_grad_(False)
        self._device = get_device(self.module)
        self._lock = threading.Lock()
        self._cached_pass: tuple[np.ndarray, Any, Any] | None = None  # (images, inputs, logits)
        self._is_channels_last = True
        self._output_shape: tuple[int, ...] | None = None  # for one image

    def __call__(self, params: None, images: Array) -> Array:
        if self._output_shape is None:
            self._output_shape = self._probe_module(images.shape[1:])
        return _compute_logits(self, images)

    def release_module(self) -> None:
        """Free the weights, which JAX's caches would otherwise keep alive through this object."""
        del self.module, self._cached_pass

    @cached_property
    def digest(self) -> str:
        """A hash of the module's structure, weights, numeric attributes and user's `forward` code.

        This package's wrapper modules contribute their values, but not their identifiers or code.
        """
        digest = hashlib.sha256(_describe_structure(self.module).encode())
        for layer in self.module.modules():
            is_wrapper = _is_wrapper(layer)
            code = getattr(type(layer).forward, "__code__", None)
            if code and not is_wrapper and not type(layer).__module__.startswith(("torch", "timm")):
                numbers = [value for value in code.co_consts if isinstance(value, int | float)]
                digest.update(code.co_code + repr((numbers, code.co_names)).encode())
            for name, value in (
                *layer._parameters.items(),
                *layer._buffers.items(),
                *vars(layer).items(),
            ):
                if isinstance(value, torch.Tensor):
                    digest.update(value.detach().cpu().contiguous().numpy())
                elif isinstance(value, int | float) and not name.startswith("_"):
                    digest.update(repr(value if is_wrapper else (name, value)).encode())
        return f"torch:{digest.hexdigest()}"

    def _probe_module(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Select the memory format, and return the output shape for one image."""
        images = np.zeros((2, *image_shape), np.float32)
        try:
            self.module.to(memory_format=torch.channels_last)
            return self._run_forward(images, requires_grad=False).shape[1:]
        except (RuntimeError, AssertionError):  # `view` and 3-D kernels need the contiguous format
            self._is_channels_last = False
            self.module.to(memory_format=torch.contiguous_format)
        try:
            return self._run_forward(images, requires_grad=False).shape[1:]
        except (RuntimeError, AssertionError) as error:
            raise InputError(
                f"the module fails on images of shape {image_shape}: {error}"
            ) from error

    def _run_module(self, images: np.ndarray, requires_grad: bool) -> tuple[Any, Any]:
        """Return the NHWC input tensor and the logits."""
        inputs = torch.tensor(images, device=self._device, requires_grad=requires_grad)
        nchw_inputs = inputs.permute(0, 3, 1, 2)
        nchw_inputs = nchw_inputs if self._is_channels_last else nchw_inputs.contiguous()
        return inputs, run_module(self.module, nchw_inputs, requires_grad)

    def _run_forward(self, images: np.ndarray, requires_grad: bool) -> np.ndarray:
        """Map (..., H, W, C) images to (..., classes) logits."""
        flat_images = np.reshape(images, (-1, *images.shape[-3:]))
        with self._lock:
            self._cached_pass = None  # free the previous graph first
            inputs, logits = self._run_module(flat_images, requires_grad)
            if requires_grad:
                self._cached_pass = (flat_images.copy(), inputs, logits)
        return logits.detach().cpu().numpy().reshape(*images.shape[:-3], *logits.shape[1:])

    def _run_backward(self, images: np.ndarray, cotangents: np.ndarray, _logits: Any) -> np.ndarray:
        """Return the (..., H, W, C) input gradients. The leading axes are broadcast.

        Along a leading axis where `images` has size 1, all cotangents reuse one autograd graph.
        `_logits` is an argument only so that XLA schedules the forward callback first.
        """
        batch_rank = images.ndim - 3
        batch_shape = np.broadcast_shapes(images.shape[:batch_rank], cotangents.shape[:batch_rank])
        cotangents = np.broadcast_to(cotangents, batch_shape + cotangents.shape[batch_rank:])
        pass_counts = [
            size if images.shape[axis] == 1 else 1 for axis, size in enumerate(batch_shape)
        ]
        gradients = np.zeros(batch_shape + images.shape[-3:], np.float32)
        flat_images = images.reshape(-1, *images.shape[-3:])
        with self._lock:
            if self._cached_pass is None or not np.array_equal(self._cached_pass[0], flat_images):
                self._cached_pass = (flat_images.copy(), *self._run_module(flat_images, True))
            _, inputs, logits = self._cached_pass
            for pass_index in np.ndindex(*pass_counts):
                rows = tuple(
                    index if pass_count > 1 else slice(None)
                    for index, pass_count in zip(pass_index, pass_counts, strict=True)
                )
                gradient = compute_input_gradient(logits, inputs, cotangents[rows])
                gradients[rows] = gradient.cpu().numpy().reshape(gradients[rows].shape)
        return gradients


def _is_wrapper(module: Any) -> bool:
    """Return whether this package defines `module`, as it does `NormalisedModule`."""
    return type(module).__module__.startswith("uapjax.")


def _describe_structure(module: Any) -> str:
    """Return `repr(module)`, without this package's wrappers around the user's model."""
    if _is_wrapper(module):
        return "".join(map(_describe_structure, module.children()))
    return repr(module)


def _call_on_host(function: Callable[..., Any], shape: tuple[int, ...], *args: Array) -> Array:
    """Call a NumPy `function` that returns a float32 array of `shape`."""

    def compute_result(*arrays: Any) -> np.ndarray:
        return function(*map(np.asarray, arrays))

    def write_result(_context: Any, output: Any, *buffers: Any) -> None:
        np.asarray(output)[...] = compute_result(*buffers)

    result_type = jax.ShapeDtypeStruct(shape, jnp.float32)
    # `pure_callback` needs an XLA thread to copy its arguments, which deadlocks on one CPU core.
    if jax.default_backend() == "cpu":
        return buffer_callback(write_result, result_type, vmap_method="expand_dims")(*args)
    return jax.pure_callback(compute_result, result_type, *args, vmap_method="expand_dims")


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _compute_logits(apply: TorchApply, images: Array) -> Array:
    return _call_forward(apply, images, requires_grad=False)[0]


def _call_forward(
    apply: TorchApply, images: Array, requires_grad: bool = True
) -> tuple[Array, Any]:
    shape = (len(images), *(apply._output_shape or ()))
    logits = _call_on_host(partial(apply._run_forward, requires_grad=requires_grad), shape, images)
    return logits, (images, logits)


def _call_backward(apply: TorchApply, residuals: Any, cotangents: Array) -> tuple[Array]:
    images, logits = residuals
    return (_call_on_host(apply._run_backward, images.shape, images, cotangents, logits),)


_compute_logits.defvjp(_call_forward, _call_backward)
