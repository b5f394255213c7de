"""A traced PyTorch module as a list of ATen operator calls, and its evaluation in JAX."""

import dataclasses
import functools
import hashlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from uapjax.backend.pytorch.layout import NHWC, Tensor
from uapjax.backend.pytorch.operators import OPERATORS

Weights = dict[str, dict[str, Array]]  # by collection ("params" or "buffers"), then by name


@dataclasses.dataclass(frozen=True)
class Reference:
    """An argument that is the input images (`index` 0) or the result of `steps[index - 1]`."""

    index: int

    def __repr__(self) -> str:
        return f"Result(number={self.index})"  # a stored format: see `AtenGraph.digest`


class Step(NamedTuple):
    """One operator call. Its arguments are constants, references, or tuples of these."""

    operator: str  # an ATen name, "python.NAME" for a function in `operator`, or "weight"
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()

    def __repr__(self) -> str:
        # A stored format: see `AtenGraph.digest`.
        return f"Step(operator={self.operator!r}, args={self.args}, options={self.kwargs})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AtenGraph:
    """A translated module: `apply(params, images)`. Equal graphs share their compiled code."""

    steps: tuple[Step, ...]
    output: Reference
    layer_outputs: tuple[tuple[str, Reference], ...]  # by submodule path, in evaluation order
    is_batched: bool  # if False, the steps process one image and are mapped over the batch

    def __call__(self, params: Weights, images: Array) -> Array:
        return self._evaluate(params, images, lambda values: values[self.output.index].to_array())

    def features(self, params: Weights, images: Array) -> dict[str, Array]:
        """Return the output of each submodule by its path, for `Classifier.features`."""
        features = self._evaluate(params, images, self._read_features)
        return dict(zip(dict(self.layer_outputs), features, strict=True))

    @functools.cached_property
    def digest(self) -> str:
        """The model's architecture in run ids and stored files.

        The hashed text is a stored format. `Step` and `Reference` write it from string literals, so
        it does not depend on the identifiers in this package.
        """
        text = repr((self.steps, self.output, self.layer_outputs, self.is_batched))
        return f"aten:{hashlib.sha256(text.encode()).hexdigest()}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AtenGraph) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def _evaluate(
        self, params: Weights, images: Array, read_result: Callable[[list[Any]], Any]
    ) -> Any:
        if self.is_batched:
            return read_result(self._run_steps(params, images))
        results = jax.vmap(lambda image: read_result(self._run_steps(params, image[None])))(images)
        return jax.tree.map(lambda rows: rows[:, 0] if rows.shape[1:2] == (1,) else rows, results)

    def _run_steps(self, params: Weights, images: Array) -> list[Any]:
        """Return the values that a `Reference` indexes: the images, then each step's result."""
        values: list[Any] = [Tensor(images.astype("float32"), NHWC)]
        functions = OPERATORS | {
            "weight": lambda collection, name, order: Tensor(params[collection][name], order)
        }
        for name, *arguments in self.steps:
            function = functions.get(name) or getattr(operator, name.removeprefix("python."))
            args, kwargs = jax.tree.map(
                lambda arg: values[arg.index] if isinstance(arg, Reference) else arg, arguments
            )
            values.append(function(*args, **dict(kwargs)))
        return values

    def _read_features(self, values: list[Any]) -> list[Array]:
        map_sizes = {values[0].shape[2:]} | {
            value.shape[2:]
            for step, value in zip(self.steps, values[1:], strict=True)
            if step.operator == "conv2d"
        }
        return [
            _convert_feature(values[output.index], map_sizes) for _, output in self.layer_outputs
        ]


def _convert_feature(tensor: Tensor, map_sizes: set[tuple[int, ...]]) -> Array:
    """Return an NCHW feature map as NHWC, and any other tensor in PyTorch's order.

    `map_sizes` has the (height, width) of the input and of each convolution's output. It identifies
    the feature maps that the module itself has already permuted to NHWC.
    """
    is_channels_first = tensor.shape[2:] in map_sizes and tensor.shape[1:3] not in map_sizes
    return tensor.to_array(NHWC if is_channels_first or tensor.order == NHWC else None)
