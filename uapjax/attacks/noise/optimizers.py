"""The optimisers of `ProjectedNoise`: its default, and optax's by name."""

from collections.abc import Callable
from typing import Any

import optax

# A ready optimiser with its own learning rate, or a function of the learning rate.
type Optimizer = optax.GradientTransformation | Callable[[Any], optax.GradientTransformation]


def quick_adam(learning_rate: Any) -> optax.GradientTransformation:
    """Return Adam with β₁ = 0.5. Little momentum suits steps that are as large as the ball."""
    return optax.adam(learning_rate, b1=0.5, eps=1e-20)


def list_optimizers() -> dict[str, Optimizer]:
    return {"quick_adam": quick_adam} | {
        name: value
        for name, value in vars(optax).items()
        if name.islower() and str(getattr(value, "__module__", "")).endswith(".alias")
    }
