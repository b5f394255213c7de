"""The error that selects the callback instead of the translation."""

from uapjax.errors import InputError


class TranslationError(InputError):
    """A PyTorch module has no exact translation to JAX, so it must run through the callback."""
