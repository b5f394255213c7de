"""Schedules: functions from a run's progress, 0 to 1, to a fraction of the first learning rate.

Example:
    >>> float(cosine(0.0)), float(cosine(1.0)), float(constant(0.5))
    (1.0, 0.0, 1.0)
"""

from collections.abc import Callable

import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

Schedule = Callable[[ArrayLike], ArrayLike]
cosine: Schedule = optax.cosine_decay_schedule(1.0, 1)
constant: Schedule = optax.constant_schedule(1.0)
SCHEDULES = {"cosine": cosine, "constant": constant}
# A caller's own loop may continue past the end, to follow a model whose weights change.
_MIN_SCALE_AFTER_END = 0.1


def compute_lr_scale(schedule: str | Schedule, progress: Array) -> Array:
    """Return the factor of the learning rate at `progress`, as a float32 scalar."""
    function = SCHEDULES[schedule] if isinstance(schedule, str) else schedule
    min_scale = _MIN_SCALE_AFTER_END * (progress >= 1)
    return jnp.maximum(function(progress.clip(max=1)), min_scale).astype(jnp.float32)
