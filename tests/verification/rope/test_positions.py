"""The words for pairs that follow the wrong axis of a position."""

import numpy as np
import pytest

from rope_export.verification.rope.positions import axes_fault

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("in_file", "in_model", "text"),
    [
        ([1, 1, 0, 0], [0, 0, 1, 1], "pair 0 follows the width in the file, and the height in the model"),
        ([0, 0, 1, 2], [0, 1, 1, 2], "pair 1 follows the time in the file, and the height in the model"),
        ([0, 0, 0, 0], [0, 0, 1, 1], "the file does not heed the width of a position"),
        ([0, 0, 0, 0], [0, 1, 1, 2], "the file does not heed the height or width of a position"),
    ],
)
def test_the_axis_is_named(in_file, in_model, text):
    assert axes_fault(np.array(in_file), np.array(in_model), max(in_model) + 1) == text
