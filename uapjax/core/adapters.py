"""Flax modules as `apply(params, images)` functions that run in inference mode.

The adapters compare by value, so two models of one architecture share their compiled code.
"""

import dataclasses
import functools
import inspect
import itertools
from typing import Any

from flax import linen, nnx
from jax import Array
from jax.extend.core import get_opaque_trace_state

type CallKwargs = tuple[tuple[str, Any], ...]  # the items of a dict, so that they are hashable

_INFERENCE_MODE_KWARGS = {
    "train": False,
    "training": False,
    "is_training": False,
    "deterministic": True,
    "use_running_average": True,
}


def _select_inference_kwargs(names: Any) -> dict[str, bool]:
    return {name: value for name, value in _INFERENCE_MODE_KWARGS.items() if name in names}


def _resolve_call_kwargs(module: Any, overrides: dict[str, Any]) -> CallKwargs:
    """Return the inference-mode keywords that `module.__call__` accepts, and `overrides`."""
    defaults = _select_inference_kwargs(inspect.signature(module.__call__).parameters)
    return tuple(sorted((defaults | overrides).items()))


class _OutputRecorder(dict[str, Array]):
    """Layers' outputs by path. Later calls of one layer get the suffixes ":2", ":3" and so on."""

    def __init__(self) -> None:
        self._trace_state = get_opaque_trace_state()

    def record_output(self, path: tuple[Any, ...], output: Any) -> None:
        # A tracer from inside `scan` or `remat` is invalid outside it.
        if isinstance(output, Array) and get_opaque_trace_state() == self._trace_state:
            name = ".".join(map(str, path))
            candidates = itertools.chain([name], (f"{name}:{n}" for n in itertools.count(2)))
            self[next(candidate for candidate in candidates if candidate not in self)] = output


@functools.cache
def _make_recording_subclass(cls: Any) -> type:
    """Return a subclass of an NNX module class that passes each output to `self._record_output`."""

    def call_and_record(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = cls.__call__(self, *args, **kwargs)
        self._record_output(output)
        return output

    return type(cls)(cls.__name__, (cls,), {"__call__": call_and_record})


@dataclasses.dataclass(frozen=True)
class NnxApply:
    """The `apply` function of an NNX model, whose state is the `params` argument."""

    graph: Any
    options: CallKwargs

    def __call__(self, state: Any, images: Array) -> Array:
        return nnx.merge(self.graph, state, copy=True)(images, **dict(self.options))

    def features(self, state: Any, images: Array) -> dict[str, Array]:
        """Return the output of each submodule, by its path."""
        model = nnx.merge(self.graph, state, copy=True)  # only this copy is modified below
        recorder = _OutputRecorder()
        for path, module in nnx.iter_modules(model):
            if path and callable(module):
                object.__setattr__(module, "__class__", _make_recording_subclass(type(module)))
                vars(module)["_record_output"] = functools.partial(recorder.record_output, path)
        model(images, **dict(self.options))
        return recorder


@dataclasses.dataclass(frozen=True)
class LinenApply:
    """The `apply` function of a Linen module, whose variables are the `params` argument."""

    module: Any
    options: CallKwargs

    def __call__(self, variables: Any, images: Array) -> Array:
        return self.module.apply(variables, images, **dict(self.options))

    def features(self, variables: Any, images: Array) -> dict[str, Array]:
        """Return the output of each submodule, by its path."""
        recorder = _OutputRecorder()

        def call_and_record(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
            output = method(*args, **kwargs)
            if context.method_name == "__call__" and context.module.path:
                recorder.record_output(context.module.path, output)
            return output

        with linen.intercept_methods(call_and_record):
            self(variables, images)
        return recorder


def split_nnx(model: Any, call_kwargs: dict[str, Any]) -> tuple[NnxApply, Any]:
    """Return the `apply` function and the state of a copy of `model` in inference mode."""
    model = nnx.merge(*nnx.split(model), copy=True)
    model.eval()
    graph, state = nnx.split(model)
    return NnxApply(graph, _resolve_call_kwargs(model, call_kwargs)), state


def wrap_linen(module: Any, call_kwargs: dict[str, Any]) -> LinenApply:
    """Return the `apply` function of a copy of `module` in inference mode."""
    field_names = {field.name for field in dataclasses.fields(module)}
    module = module.clone(**_select_inference_kwargs(field_names))
    return LinenApply(module, _resolve_call_kwargs(module, call_kwargs))
