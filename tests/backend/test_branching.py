"""Under `vmap`, `compute_in_active_rows` skips the inactive rows."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import uapjax
from tests.helpers import make_random_images
from uapjax.backend import sizing
from uapjax.backend.branching import compute_in_active_rows


def make_row_counter():
    """Return a list of row counts, and an identity that appends to it whenever it runs."""
    counts = []

    def record_size(rows):
        counts.append(rows.size)
        return rows

    def count_rows(scalar):
        return jax.pure_callback(
            record_size, jax.typeof(scalar), scalar, vmap_method="broadcast_all"
        )

    return counts, count_rows


ROW_COUNTS, count_rows = make_row_counter()


@jax.jit
@partial(jax.vmap, in_axes=(0, 0, None))
def scale_if(condition, value, factor):
    return compute_in_active_rows(condition, lambda: count_rows(value) * factor, -1.0, min_rows=4)


@given(st.lists(st.booleans(), min_size=22, max_size=22))
def test_compute_in_active_rows_runs_only_chunks_of_active_rows(conditions):
    ROW_COUNTS.clear()
    values = np.arange(22, dtype=np.float32)
    actual = scale_if(np.array(conditions), values, 3.0)
    np.testing.assert_array_equal(actual, np.where(conditions, 3 * values, -1))
    assert [4] * math.ceil(sum(conditions) / 4) == ROW_COUNTS


@pytest.mark.parametrize("screen", [False, True], ids=["exact", "screened"])
def test_vmapped_deepfool_runs_few_unneeded_backward_passes(screen, monkeypatch):
    counts, count_rows = make_row_counter()

    @jax.custom_vjp
    def count_backward_passes(x):
        return x

    count_backward_passes.defvjp(
        lambda x: (x, None),
        lambda _, cotangent: (cotangent.at[0, 0].set(count_rows(cotangent[0, 0])),),
    )
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) for shape in ((16, 32), (32, 10))]
    images = make_random_images(256)

    def run_deepfool(min_batch_size):
        def apply(weights, x):
            return count_backward_passes(jnp.tanh(x.reshape(len(x), -1) @ weights[0])) @ weights[1]

        monkeypatch.setattr(sizing, "get_min_backward_batch_size", lambda _: min_batch_size)
        model = uapjax.Classifier(apply, weights, (4, 4, 1))
        counts.clear()
        result = jax.device_get(
            jax.vmap(lambda x: uapjax.deepfool(model, x, screen=screen))(images)
        )
        return result, sum(counts)

    lockstep, lockstep_count = run_deepfool(min_batch_size=10_000)
    compacted, compacted_count = run_deepfool(min_batch_size=1)
    np.testing.assert_allclose(compacted.perturbation, lockstep.perturbation, atol=1e-4)
    np.testing.assert_array_equal(compacted.gradients, lockstep.gradients)
    assert compacted.gradients.sum() <= compacted_count < 0.6 * lockstep_count
