import numpy as np
import pytest

from uapjax.data.layout import move_channels_last


@pytest.mark.parametrize(
    ("shape", "expected_axes"),
    [
        ((3, 4, 5), (1, 2, 0)),
        ((2, 1, 4, 5), (0, 2, 3, 1)),
        ((4, 5, 3), (0, 1, 2)),
        ((3, 4, 3), (0, 1, 2)),
        ((2, 4, 5), (0, 1, 2)),
        ((3, 4), (0, 1)),
    ],
)
def test_move_channels_last_transposes_only_channels_first_arrays(shape, expected_axes):
    images = np.arange(np.prod(shape)).reshape(shape)
    np.testing.assert_array_equal(move_channels_last(images), images.transpose(expected_axes))
