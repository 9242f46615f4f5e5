"""A mistake that is made in numpy gets its own hint, and no other."""

import numpy as np
import pytest
from formulas import ladder, turned

from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.core.schedules import Fixed, frozen
from rope_export.verification.rope_graphs.diagnosis import what_would_match

pytestmark = pytest.mark.quick

FREQUENCIES = ladder(10, 6)
AXES = 0, 0, 1, 1, 2, 2
ROPE = Rope("mrope", Fixed(frozen(FREQUENCIES)), AXES, Layout(12, 6), amplitude=1.3)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1, 2, 9, 12))
POSITIONS = RANDOM.uniform(0, 50, (3, 1, 9)).round()


def hint(pairing="half", axes=AXES, speed=1.0, amplitude=1.3):
    angles = speed * POSITIONS[list(axes), 0].T * FREQUENCIES
    return what_would_match(ROPE, POSITIONS, 51, X, turned(X, amplitude * np.exp(1j * angles), pairing))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"pairing": "adjacent"}, "adjacent pairing"),
        ({"pairing": "deinterleave"}, "deinterleave pairing"),
        ({"pairing": "half-per-axis"}, "half-per-axis pairing"),
        ({"speed": -1}, "the sign reversed"),
        ({"amplitude": 1}, "no amplitude"),
        ({"axes": (0, 0, 2, 2, 1, 1)}, "the height and width axes swapped"),
        ({"axes": (0, 1, 2, 0, 1, 2)}, "interleaved MRoPE bands"),
    ],
)
def test_one_mistake_is_named(mistake, words):
    assert hint(**mistake) == f" It would match with {words}."


@pytest.mark.parametrize("mistake", [{}, {"speed": 0.5}, {"speed": -1, "pairing": "adjacent"}], ids=str)
def test_nothing_is_guessed_where_no_single_change_helps(mistake):
    assert hint(**mistake) == ""
