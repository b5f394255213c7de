"""Run a PyTorch module as a JAX function: by translation if possible, otherwise by callback."""

from uapjax.errors import make_missing_extra_error

try:
    import torch  # noqa: F401
except ImportError as error:
    raise make_missing_extra_error("a PyTorch model", "torch") from error
