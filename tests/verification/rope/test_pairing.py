"""The words for a difference in pairing, with the file's pairs written out by hand."""

from dataclasses import replace

import pytest
from formulas import channels
from hypothesis import given
from hypothesis import strategies as st

from rope_export.core.layouts import Layout
from rope_export.core.rope import Rope
from rope_export.core.schedules import Fixed
from rope_export.detect.rotations.patterns import Pattern
from rope_export.verification.rope.expectation import STILL
from rope_export.verification.rope.pairing import match_pairs

pytestmark = pytest.mark.quick

HALF = ((0, 2), (1, 3))
ADJACENT = ((0, 1), (2, 3))
LAST = ((4, 6), (5, 7))
HALF_OF_A_HEAD = Layout(8, 2)
PAIRINGS = st.sampled_from(["half", "adjacent", "deinterleave", "half-per-axis"])


def matched(read, write=None, head_dim=8, layout=HALF_OF_A_HEAD, frequencies=None, **flags):
    schedule = Fixed(tuple(frequencies or [1.0] * layout.pairs))
    rope = Rope("sequence", schedule, (0,) * layout.pairs, layout)
    pattern = replace(
        Pattern.of(layout, "pairs", ("tokens",)), head_dim=head_dim, read=read, write=write or read
    )
    flags = {"latent": False, "is_result": False, "returns_tables": False} | flags
    indices, difference = match_pairs(pattern, rope, **flags)
    return None if indices is None else indices.tolist(), difference


@given(PAIRINGS, PAIRINGS, st.integers(1, 8), st.booleans())
def test_pairings_differ_just_where_their_channels_do(in_file, in_model, quarter, is_result):
    def pairs(pairing):
        return [tuple(zip(a.tolist(), b.tolist(), strict=True)) for a, b in channels(pairing, 2 * quarter)]

    layout = Layout(32, 2 * quarter, in_model)
    _, difference = matched(*pairs(in_file), 32, layout, is_result=is_result)
    # In attention, the order in which the channels are written does not matter.
    compared = slice(2 if is_result else 1)
    assert (difference is None) == (pairs(in_file)[compared] == pairs(in_model)[compared])


@given(st.permutations(range(4)))
def test_pairs_in_any_order_are_traced_to_the_models(order):
    assert matched(tuple((pair, pair + 4) for pair in order), layout=Layout(8, 4)) == (order, None)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ({"read": HALF, "head_dim": 16}, "the file's heads have 16 channels, and the model's 8"),
        ({"read": ((0, 1),)}, "the file rotates 2 of 8 channels, and the model 4"),
        ({"read": LAST}, "the file rotates channels 4 to 7, and the model 0 to 3"),
        ({"read": ADJACENT}, "the file pairs adjacent channels, and the model pairs channel i with i + 2"),
        ({"read": ((0, 3), (1, 2))}, "the file pairs channels in no usual way"),
        (
            {"read": HALF, "write": ADJACENT, "is_result": True},
            "writes the rotated channels in another order",
        ),
    ],
)
def test_the_difference_is_named(file, words):
    assert words in matched(**file)[1].text


def test_only_in_attention_can_weights_make_up_for_a_pairing():
    assert matched(ADJACENT)[1].excusable
    assert not matched(ADJACENT, is_result=True)[1].excusable


def test_other_ways_to_write_the_same_rotation():
    assert matched(LAST, latent=True) == ([0, 1], None)
    assert matched(HALF, head_dim=4) == ([0, 1], None)
    assert matched(HALF + LAST) == ([0, 1, STILL, STILL], None)
    assert matched(HALF[:1], frequencies=[1.0, 0.0]) == ([0], None)
    assert matched(HALF, layout=Layout(8, 2, "deinterleave"), returns_tables=True) == ([0, 1], None)
