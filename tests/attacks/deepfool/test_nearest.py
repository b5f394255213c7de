import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from uapjax.attacks.deepfool import nearest
from uapjax.attacks.deepfool.plane import Step


@given(costs=st.lists(st.integers(0, 99), min_size=1, max_size=9), group_size=st.integers(1, 10))
def test_find_exactly_returns_first_nearest_candidate_for_any_group_size(costs, group_size):
    table = jnp.float32(costs)
    result = nearest.find_exactly(lambda k: Step(k, table[k], table[k]), table, group_size)
    assert (result.move, result.gradient_count) == (np.argmin(costs), len(costs))
