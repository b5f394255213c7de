"""Copy, wrap and call PyTorch modules. The translation and the callback share these functions."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from uapjax.errors import InputError

_OUTPUT_NAMES = ("logits", "image_embeds", "pooler_output")  # from transformers, by priority


class NormalisedModule(torch.nn.Module):
    """Computes `module((images - mean) / std)`, with one `mean` and `std` per channel.

    The attribute names are public: they are keys of `clf.params` and of `clf.features(images)`.
    """

    def __init__(self, module: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.module = module
        device = next(module.parameters()).device
        self.register_buffer("mean", torch.tensor(mean, device=device).reshape(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, device=device).reshape(-1, 1, 1))

    def forward(self, images: Any) -> Any:
        return self.module((images - self.mean) / self.std)


def copy_for_inference(module: Any) -> Any:
    """Return a deep copy of `module`, in float32 and in inference mode."""
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"module must be a torch.nn.Module, not a {type(module).__name__}")
    module_copy = copy.deepcopy(module).float()
    module_copy.eval()  # an overridden `train` may not return the module
    return module_copy


def get_device(module: Any) -> Any:
    """Return the device of the first tensor in `module`, or the default device if it has none."""
    return next(iter(module.state_dict().values()), torch.empty(0)).device


def select_output_tensor(outputs: Any) -> Any:
    """Return the logits or embeddings from a module's return value."""
    if isinstance(outputs, torch.Tensor):
        return outputs
    is_mapping = isinstance(outputs, Mapping)
    for name in _OUTPUT_NAMES:
        value = outputs.get(name) if is_mapping else getattr(outputs, name, None)
        if isinstance(value, torch.Tensor):
            return value.flatten(1) if value.shape[2:] == (1, 1) else value
    if isinstance(outputs, Mapping | tuple | list):
        values = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
        matrices = [
            value for value in values if isinstance(value, torch.Tensor) and value.ndim == 2
        ]
        if len(matrices) == 1 or (matrices and not is_mapping and matrices[0] is values[0]):
            return matrices[0]
    raise InputError(
        f"the module must return logits or embeddings, but its {type(outputs).__name__} has none "
        f"of {', '.join(_OUTPUT_NAMES)} and no unique 2-D tensor; "
        "wrap it in a module that returns one tensor"
    )


@contextlib.contextmanager
def _use_full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 in float32 operators, however the user has enabled them."""
    backends = torch.backends
    settings = (
        backends.cuda.matmul,
        backends.cudnn.conv,
        backends.mkldnn.matmul,
        backends.mkldnn.conv,
    )
    with contextlib.ExitStack() as stack:
        for setting in settings:
            stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
            setting.fp32_precision = "ieee"
        yield


def run_module(module: Any, images: Any, requires_grad: bool) -> Any:
    """Return the output for NCHW `images`, in full float32."""
    with torch.set_grad_enabled(requires_grad), _use_full_precision():
        # The module may modify its input in place.
        return select_output_tensor(module(images.clone()))


def compute_input_gradient(outputs: Any, inputs: Any, cotangent: Any) -> Any:
    """Return the gradient of `inputs`, in full float32. The autograd graph is kept."""
    if not outputs.requires_grad:
        return torch.zeros_like(inputs)
    cotangent = torch.tensor(cotangent, dtype=outputs.dtype, device=outputs.device)
    with _use_full_precision():
        return torch.autograd.grad(
            outputs, inputs, cotangent.reshape(outputs.shape), True, materialize_grads=True
        )[0]
