"""Which fields of a `PyTree` are traced."""

from collections.abc import Callable

import jax
import pytest

from uapjax.pytree import PyTree, get_field_types, static

type Rate = float
type OptionalRate = Rate | None
type FloatCount = int


@pytest.mark.parametrize(
    ("annotation", "is_traced"),
    [
        (float, True),
        (Rate, True),
        (OptionalRate, True),
        ("OptionalRate", True),
        (int | jax.Array, True),
        (int, False),
        (FloatCount, False),
        (int | Callable[[float], jax.Array], False),
        ("OnlyForTypeCheckers", False),
    ],
)
def test_integer_is_traced_only_if_field_admits_floats_or_arrays(annotation, is_traced):
    namespace = {"__annotations__": {"value": annotation}, "__module__": __name__}
    node = type("Node", (PyTree,), namespace)(1)
    assert jax.tree.leaves(node) == [1] * is_traced


def test_static_field_survives_flattening():
    class Node(PyTree):
        rate: OptionalRate
        width: float = static(default=1.5)

    assert get_field_types(Node) == {"rate": (float, type(None)), "width": (float,)}
    assert jax.tree.map(lambda leaf: 2 * leaf, Node(1.0)) == Node(2.0, 1.5)
