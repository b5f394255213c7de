"""Convert a `torch.export` program to an `AtenGraph` and its weights."""

import collections
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch.export.graph_signature import InputKind

from uapjax.backend.pytorch.errors import TranslationError
from uapjax.backend.pytorch.fx_analysis import (
    find_live_nodes,
    get_operator_name,
    has_aliased_write,
    has_translation,
)
from uapjax.backend.pytorch.graph import AtenGraph, Reference, Step, Weights
from uapjax.backend.pytorch.layout import get_kernel_order

_IGNORED_KWARGS = (
    "device",
    "layout",
    "memory_format",
    "non_blocking",
    "pin_memory",
    "requires_grad",
)
_KERNEL_OPERATORS = ("conv1d", "conv2d", "conv3d", "linear")
_ROOT_PREFIX = "root."  # added to every path by `export._RootModule`


class GraphBuilder:
    """Accumulates the steps, weights and submodule outputs of one exported program."""

    def __init__(self, program: Any) -> None:
        self._program = program
        self._input_specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._tensors = program.state_dict | program.constants
        self._is_frozen = not any(parameter.requires_grad for parameter in program.parameters())
        self._steps: list[Step] = []
        self._weights: Weights = {"params": {}, "buffers": {}}
        self._outputs_by_call: dict[str, tuple[str, Reference]] = {}  # (submodule path, output)

    def build_graph(self, is_batched: bool) -> tuple[AtenGraph, Weights]:
        """Return the graph and its weights. Repeated calls of a submodule get ":2", ":3", ..."""
        (output,) = self._add_graph(self._program.graph_module, inputs=())
        call_counts: collections.Counter[str] = collections.Counter()
        layer_outputs = []
        for path, reference in self._outputs_by_call.values():
            call_counts[path] += 1
            name = path if call_counts[path] == 1 else f"{path}:{call_counts[path]}"
            layer_outputs.append((name, reference))
        return AtenGraph(
            tuple(self._steps), output, tuple(layer_outputs), is_batched
        ), self._weights

    def _add_graph(self, graph_module: Any, inputs: tuple[Reference, ...]) -> Any:
        """Add the steps of an FX graph, and return its outputs. Only a subgraph has `inputs`."""
        results = dict(zip(graph_module.graph.nodes, inputs, strict=False))

        def convert_argument(arg: Any) -> Any:
            if isinstance(arg, list | tuple):
                return tuple(map(convert_argument, arg))
            if isinstance(arg, torch.dtype):
                return _get_dtype_name(arg)
            return results[arg] if isinstance(arg, torch.fx.Node) else arg

        for node in find_live_nodes(graph_module.graph):
            if node.op == "placeholder":
                results[node] = results.get(node) or self._add_input(node)
            elif node.op == "get_attr":
                results[node] = getattr(graph_module, node.target)
            elif node.op == "call_function":
                kwargs = {
                    name: convert_argument(value)
                    for name, value in node.kwargs.items()
                    if name not in _IGNORED_KWARGS
                }
                results[node] = self._add_call(node, convert_argument(node.args), kwargs)
                self._record_layer_output(node, results[node])
        return convert_argument(graph_module.graph.output_node().args[0])

    def _add_step(self, name: str, /, *args: Any, **kwargs: Any) -> Reference:
        self._steps.append(Step(name, args, tuple(kwargs.items())))
        return Reference(len(self._steps))

    def _add_input(self, node: Any) -> Reference:
        """Return a reference to the images, or store a weight and add the step that loads it."""
        spec = self._input_specs[node.name]
        if spec.kind == InputKind.USER_INPUT:
            return Reference(0)
        tensor = self._tensors[spec.target]
        name = spec.target.removeprefix(_ROOT_PREFIX)
        is_trainable = spec.kind == InputKind.PARAMETER and (
            tensor.requires_grad or self._is_frozen
        )
        collection = "params" if is_trainable else "buffers"
        is_kernel = tensor.ndim > 1 and any(
            get_operator_name(user.target) in _KERNEL_OPERATORS and user.args[1] is node
            for user in node.users
        )
        order = get_kernel_order(tensor.ndim) if is_kernel else tuple(range(tensor.ndim))
        array = tensor.detach().permute(order).cpu().contiguous().numpy()
        if array.dtype == np.int64 and (array != array.astype(np.int32)).any():
            raise TranslationError(f"{name} has values beyond int32, JAX's widest integer")
        self._weights[collection][name] = jnp.array(array, _get_dtype_name(tensor.dtype))
        return self._add_step("weight", collection, name, order)

    def _add_call(self, node: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not has_translation(node):
            raise TranslationError(f"{node.target} has no translation")
        name = get_operator_name(node.target)
        if name.startswith("wrap_with"):
            return self._add_block(name, args)
        if name == "python.getitem" and isinstance(args[0], tuple):  # an output of a block
            return args[0][args[1]]
        if name == "to":
            return self._add_step(name, args[0], _get_dtype_name(node.meta["val"].dtype))
        if name == "squeeze":  # the batch dim is symbolic, so it is kept for a batch of one image
            shape = node.args[0].meta["val"].shape
            dims = np.ravel(args[1]).tolist() if len(args) > 1 else range(len(shape))
            unit_dims = tuple(
                dim % len(shape) for dim in dims if isinstance(shape[dim], int) and shape[dim] == 1
            )
            return self._add_step(name, args[0], unit_dims, **kwargs)
        return self._add_step(name, *args, **kwargs)

    def _add_block(self, name: str, args: tuple[Any, ...]) -> tuple[Reference, ...]:
        """Add the steps of a `no_grad` or `autocast` block, and return its outputs."""
        # autocast: (device type, dtype, is enabled, is cached, body, *inputs)
        # set_grad_enabled: (is enabled, body, *inputs)
        is_autocast = name == "wrap_with_autocast"
        if is_autocast and args[2]:
            raise TranslationError("it enables autocast")
        body, *inputs = args[4:] if is_autocast else args[1:]
        if has_aliased_write(body.graph):
            raise TranslationError("it modifies a tensor in place under no_grad or autocast")
        outputs = self._add_graph(body, tuple(inputs))
        if is_autocast or args[0]:
            return outputs
        return tuple(self._add_step("detach", output) for output in outputs)

    def _record_layer_output(self, node: Any, reference: Reference) -> None:
        """A submodule's output is the last tensor that is computed in it and used outside it."""
        if isinstance(node.meta.get("val"), torch.Tensor):
            for call, (path, _) in reversed(node.meta.get("nn_module_stack", {}).items()):
                is_used_outside = any(
                    call not in user.meta.get("nn_module_stack", ()) for user in node.users
                )
                if path.startswith(_ROOT_PREFIX) and is_used_outside:
                    self._outputs_by_call.pop(call, None)  # to move the entry to the end
                    self._outputs_by_call[call] = (path.removeprefix(_ROOT_PREFIX), reference)


def _get_dtype_name(dtype: Any) -> str:
    """Return JAX's name for a PyTorch dtype, with 64-bit types narrowed to 32 bits."""
    return str(dtype).removeprefix("torch.").replace("64", "32")
