"""Translate a PyTorch module to JAX: export it, then verify the result against PyTorch."""

import contextlib
import gc
import io
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from uapjax.backend.pytorch import verification
from uapjax.backend.pytorch.errors import TranslationError
from uapjax.backend.pytorch.export import export_module
from uapjax.backend.pytorch.graph import AtenGraph, Weights
from uapjax.backend.pytorch.modules import copy_for_inference
from uapjax.errors import InputError

logger = logging.getLogger("uapjax")


@contextlib.contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Tracing allocates millions of objects, and collections would take a third of its time."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


@_pause_garbage_collection()
def translate_module(module: Any, input_shape: Sequence[int]) -> tuple[AtenGraph, Weights] | None:
    """Return the graph and weights of `module`, for images of `input_shape` (H, W, C).

    If `module` has no exact translation, log a warning with the reason and return None.
    """
    module = copy_for_inference(module)
    images = verification.make_test_images(input_shape)
    try:
        expected = verification.compute_reference(module, images)
        verification.verify_batch_sizes(module, images, expected[0])
        example = verification.convert_to_nchw_tensor(module, images[:1])
        graph, weights = _export_with_fallback(module, example)
        verification.verify_translation(graph, weights, module, images, expected)
        return graph, weights
    except TranslationError as error:
        reason = str(error)
    except InputError:
        raise
    except Exception as error:  # tracing runs the user's code, which may raise anything
        first_line = str(error).strip().partition("\n")[0].rstrip(".")[:200]
        reason = f"tracing it failed ({type(error).__name__}: {first_line})"
    logger.warning(
        "%s is not translated to JAX, because %s. PyTorch will run it through a callback, which is "
        "slower, does not support training and does not use a TPU",
        type(module).__name__,
        reason,
    )
    return None


def _export_with_fallback(module: Any, image: Any) -> tuple[AtenGraph, Weights]:
    """Export with a symbolic batch size or, if that fails, for a single image."""
    # A failed export logs errors and prints its partial graph, so suppress all output.
    with (
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.ExitStack() as stack,
    ):
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        try:
            return export_module(module, image, is_batched=True)
        except Exception:  # for example, `len(images)` makes the batch size a constant
            return export_module(module, image, is_batched=False)
