"""The search finds a factor that was planted."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rope_export.verification.attention.fitting import best_factor

pytestmark = pytest.mark.quick


@given(st.floats(2**-12, 2**6), st.floats(0.1, 10))
def test_the_least_of_a_lopsided_error(planted, slope):
    found = best_factor(lambda factor: max(factor - planted, slope * (planted - factor)))
    assert found == pytest.approx(planted, rel=1e-6)


@given(st.integers(1, 512))
def test_the_scale_of_a_softmax(head_dim):
    scores = np.linspace(-2, 2, 9)

    def weights(scale):
        return np.exp(scale * scores) / np.exp(scale * scores).sum()

    found = best_factor(lambda scale: np.abs(weights(scale) - weights(head_dim**-0.5)).max())
    assert found == pytest.approx(head_dim**-0.5, rel=1e-6)
