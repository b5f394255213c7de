"""Trace a module with `torch.export` to a program whose operators all have a translation."""

import functools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from uapjax.backend.pytorch.errors import TranslationError
from uapjax.backend.pytorch.fx_analysis import (
    find_live_nodes,
    get_operator_name,
    has_aliased_write,
    has_scalar_read,
    has_translation,
)
from uapjax.backend.pytorch.graph import AtenGraph, Weights
from uapjax.backend.pytorch.graph_builder import GraphBuilder
from uapjax.backend.pytorch.modules import select_output_tensor
from uapjax.backend.pytorch.operators import OPERATORS

_EXAMPLE_BATCH_SIZE = 5  # differs from the batch size of the verification
_MAX_BATCH_SIZE = 2**15  # a batched trace must be valid for all batch sizes up to this


class _RootModule(torch.nn.Module):
    """Gives the traced module a copy of the images, and returns only its output tensor."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.root = module

    def forward(self, images: Any) -> Any:
        return select_output_tensor(self.root(images.clone()))


def export_module(module: Any, image: Any, is_batched: bool) -> tuple[AtenGraph, Weights]:
    """Trace `module` on a (1, C, H, W) `image`; if `is_batched`, with a symbolic batch size."""
    dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},) if is_batched else None
    example = image.repeat(_EXAMPLE_BATCH_SIZE if is_batched else 1, 1, 1, 1)
    with torch.enable_grad():  # so that the trace records the module's own `no_grad` blocks
        program = _trace_module(_RootModule(module), example, dynamic_shapes)
        batch_size = program.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
        if isinstance(batch_size, torch.SymInt):
            bounds = program.range_constraints[batch_size.node.expr]
            if bounds.lower > 2 or bounds.upper < _MAX_BATCH_SIZE:
                raise TranslationError(f"its trace is valid only for batch sizes in {bounds}")
        live_nodes = find_live_nodes(program.graph)
        if has_aliased_write(program.graph) or not all(map(has_translation, live_nodes)):
            program = _decompose_program(program)
    if program.graph_signature.buffers_to_mutate:
        raise TranslationError("its forward pass modifies its buffers")
    return GraphBuilder(program).build_graph(is_batched)


def _trace_module(module: Any, example: Any, dynamic_shapes: Any) -> Any:
    """Export `module`. It may branch on constants and buffers, as `Normalize` does on its std."""
    run_export = functools.partial(
        torch.export.export, module, (example,), dynamic_shapes=dynamic_shapes, strict=False
    )
    try:
        return run_export()
    except GuardOnDataDependentSymNode:
        # Evaluate each branch condition on the values of `example`.
        with torch._functorch.config.patch(fake_tensor_propagate_real_tensors=True):
            program = run_export()
    signature = program.graph_signature
    if has_scalar_read(program.graph, {*signature.user_inputs, *signature.inputs_to_parameters}):
        raise TranslationError("it branches on the values of its images or parameters")
    return program


@torch.library.custom_op("uapjax::detach", mutates_args=())
def _mark_detached(x: torch.Tensor) -> torch.Tensor:
    """An opaque identity that survives decomposition, and is translated as `detach`."""
    return x.clone()


_mark_detached.register_fake(torch.empty_like)


def _decompose_program(program: Any) -> Any:
    """Replace in-place operators, and those without a translation, by simpler functional ones.

    Decomposition removes `detach` and `no_grad`, so their results are marked first.
    """
    for node in list(program.graph.nodes):
        source = next(iter(node.all_input_nodes), node)
        is_block_output = get_operator_name(source.target) == "wrap_with_set_grad_enabled"
        is_no_grad_output = is_block_output and not source.args[0]
        if node.users and (is_no_grad_output or get_operator_name(node.target) == "detach"):
            with program.graph.inserting_after(node):
                marker = program.graph.call_function(torch.ops.uapjax.detach.default, (node,))
            marker.meta = dict(node.meta)
            node.replace_all_uses_with(marker, lambda user, marker=marker: user is not marker)
    program.graph_module.recompile()
    return program.run_decompositions(
        {
            target: decomposition
            for target, decomposition in torch.export.default_decompositions().items()
            if get_operator_name(target) not in OPERATORS
        }
    )
