import numpy as np
import pytest

from rope_export.verification.attention.seen_keys import cosines


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("size", "expected"), [(1, 0.6), (1e30, 0.6), (0, 0), (np.inf, 0), (np.nan, 0)])
def test_a_wild_result_is_parallel_to_nothing_by_accident(size, expected):
    result = np.array([3 * size, 4 * size], np.float32)
    assert cosines(np.array([[1, 0]], np.float32), result) == pytest.approx([expected])
