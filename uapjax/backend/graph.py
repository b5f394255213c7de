"""A traced function as a flat list of equations, which can be analysed and evaluated again.

This works on jaxprs, so the model may be written in any library.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import jax
from jax.extend.core import Literal, Var, jaxprs_in_params

Equation = Any  # a `JaxprEqn`, or a node with `invars` and `outvars` that replaces several
Rule = Callable[[Equation, list[Any]], list[Any]]
PRODUCTS = ("conv_general_dilated", "dot_general")
CHECKPOINTS = ("remat2", "checkpoint")


@dataclasses.dataclass(frozen=True)
class Graph:
    """Equations in evaluation order, split by whether they depend on the function's inputs."""

    inputs: list[Any]
    outputs: list[Any]
    constants: dict[Any, Any]  # the arrays that the function closes over, such as weights
    constant_equations: list[Equation]
    equations: list[Equation]
    dependent_vars: set[Any]  # the inputs, and every variable that is computed from them
    output_structure: Any

    @classmethod
    def trace(
        cls,
        function: Callable[..., Any],
        *args: Any,
        should_inline: Callable[[Equation], bool] = lambda eqn: True,
    ) -> Self:
        """Trace `function(*args)`, inlining the `jit` calls that `should_inline` accepts."""
        program, output_shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        graph = cls.from_jaxpr(program, should_inline)
        return dataclasses.replace(graph, output_structure=jax.tree.structure(output_shapes))

    @classmethod
    def from_jaxpr(
        cls, program: Any, should_inline: Callable[[Equation], bool] = lambda eqn: True
    ) -> Self:
        constants: dict[Any, Any] = {}
        constant_equations: list[Equation] = []
        equations: list[Equation] = []
        inputs = [Var(var.aval) for var in _get_jaxpr(program).invars]
        dependent_vars = set(inputs)

        def add_call(callee: Any, args: Sequence[Any]) -> list[Any]:
            """Every call gets new variables, since several calls may share one jaxpr."""
            jaxpr = _get_jaxpr(callee)
            renamed = dict(zip(jaxpr.invars, args, strict=True))
            for var, value in zip(jaxpr.constvars, getattr(callee, "consts", ()), strict=True):
                renamed[var] = Var(var.aval)
                constants[renamed[var]] = value
            for eqn in jaxpr.eqns:
                invars = _rename(renamed, eqn.invars)
                if eqn.primitive.name == "jit" and should_inline(eqn):
                    outvars = add_call(eqn.params["jaxpr"], invars)
                else:
                    outvars = [Var(var.aval) for var in eqn.outvars]
                    is_dependent = not dependent_vars.isdisjoint(get_variables(invars))
                    dependent_vars.update(outvars if is_dependent else ())
                    destination = equations if is_dependent else constant_equations
                    destination.append(eqn.replace(invars=invars, outvars=outvars))
                renamed.update(zip(eqn.outvars, outvars, strict=True))
            return _rename(renamed, jaxpr.outvars)

        outputs = add_call(program, inputs)
        structure = jax.tree.structure([0] * len(outputs))
        return cls(
            inputs, outputs, constants, constant_equations, equations, dependent_vars, structure
        )

    @functools.cached_property
    def _consumers(self) -> dict[Any, list[Equation | None]]:
        """The equations that read each variable; None stands for the function's result."""
        consumers: dict[Any, list[Equation | None]] = collections.defaultdict(list)
        for eqn in self.equations:
            for var in get_variables(eqn.invars):
                consumers[var].append(eqn)
        for var in get_variables(self.outputs):
            consumers[var].append(None)
        return consumers

    def is_constant(self, atom: Any) -> bool:
        return isinstance(atom, Literal) or atom not in self.dependent_vars

    def count_consumers(self, var: Any) -> int:
        return len(self._consumers[var])

    def get_only_consumer(self, var: Any) -> Equation | None:
        """Return the equation that reads `var`; None if anything else uses `var` too."""
        return self._consumers[var][0] if self.count_consumers(var) == 1 else None

    def evaluate_constants(self) -> dict[Any, Any]:
        """Return the value of every variable that does not depend on the inputs."""
        values = dict(self.constants)
        _run_equations(bind, self.constant_equations, values)
        return values

    def evaluate(self, rule: Rule, *args: Any) -> Any:
        """Call the function, giving each equation that depends on `args` to `rule`."""
        values = self.evaluate_constants()
        values.update(zip(self.inputs, jax.tree.leaves(args), strict=True))
        _run_equations(rule, self.equations, values)
        return jax.tree.unflatten(self.output_structure, read_values(values, self.outputs))


def _get_jaxpr(program: Any) -> Any:
    return getattr(program, "jaxpr", program)


def _rename(renamed: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [atom if isinstance(atom, Literal) else renamed[atom] for atom in atoms]


def _run_equations(rule: Rule, equations: Iterable[Equation], values: dict[Any, Any]) -> None:
    for eqn in equations:
        values.update(zip(eqn.outvars, rule(eqn, read_values(values, eqn.invars)), strict=True))


def read_values(values: dict[Any, Any], atoms: Sequence[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def get_variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def get_name(eqn: Equation) -> str | None:
    """Return the name of an equation's primitive; None for a fused node."""
    return None if hasattr(eqn, "equations") else eqn.primitive.name


def walk_equations(equations: Iterable[Equation]) -> Iterator[Equation]:
    """Yield the equations, and those inside their loops, calls and fused nodes."""
    for eqn in equations:
        if get_name(eqn) is None:
            yield from eqn.equations
        else:
            yield eqn
            for jaxpr in jaxprs_in_params(eqn.params):
                yield from walk_equations(jaxpr.eqns)


def bind(eqn: Equation, args: Sequence[Any], **changes: Any) -> list[Any]:
    """Evaluate one equation, with `changes` to its parameters."""
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changes))
    return outputs if eqn.primitive.multiple_results else [outputs]


def bind_with_body(eqn: Equation, args: Sequence[Any], body: Callable[..., Any]) -> list[Any]:
    """Evaluate a `scan` or a `checkpoint` with `body` in place of its jaxpr."""
    if get_name(eqn) == "scan":
        return bind(eqn, args, jaxpr=jax.make_jaxpr(body)(*eqn.params["jaxpr"].in_avals))
    return jax.checkpoint(body, policy=eqn.params["policy"])(*args)


def _get_source(eqn: Equation) -> str:
    return _get_jaxpr(eqn.params["call_jaxpr"]).debug_info.func_src_info


@functools.cache
def _trace_source(function: Callable[..., Any]) -> str:
    with jax.softmax_custom_jvp(True):
        program = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((2,), "float32"))
    return _get_source(program.eqns[0])


def is_call_to(eqn: Equation, function: Callable[..., Any]) -> bool:
    """Return whether `eqn` calls `function`, one of JAX's that has a custom derivative.

    The source location identifies it, as a user's function may have the same name.
    """
    return get_name(eqn) == "custom_jvp_call" and _get_source(eqn) == _trace_source(function)


def record_layer_outputs(apply: Callable[..., Any], params: Any, images: Any) -> dict[str, Any]:
    """Return the results of a model's convolutions and matrix products, numbered as they run."""
    outputs: dict[str, Any] = {}
    prefixes = dict(zip(PRODUCTS, ("conv", "dense"), strict=True))

    def record(eqn: Equation, args: list[Any]) -> list[Any]:
        results = bind(eqn, args)
        if eqn.primitive.name in prefixes:
            prefix = prefixes[eqn.primitive.name]
            index = sum(name.startswith(prefix) for name in outputs)
            outputs[f"{prefix}{index}"] = results[0]
        return results

    Graph.trace(apply, params, images).evaluate(record, params, images)
    return outputs
