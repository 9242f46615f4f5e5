"""Whether the checks went as far as --max-position."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rope_export.verdict.coverage import Coverage
from rope_export.verdict.outcomes import OUTPUTS, REACH, ROPE, RULES, RUNS, Passed, Unknown
from rope_export.verification.file_range import reach_outcomes

pytestmark = pytest.mark.quick

POSITIONS = st.integers(0, 9)


def reached(claim, last=None, **sides):
    return Passed(claim, Coverage("m", claim.name, last, **sides))


def reaches(asked, *outcomes):
    [outcome] = reach_outcomes(asked, outcomes)
    assert outcome.claim == REACH
    return isinstance(outcome, Passed)


def test_nothing_is_claimed_unasked():
    assert reach_outcomes(None, [reached(RUNS, 9)]) == []


@given(POSITIONS, POSITIONS, POSITIONS, POSITIONS)
def test_either_comparison_counts_and_a_mere_run_beside_them_does_not(asked, rope, outputs, runs):
    outcomes = reached(ROPE, rope), reached(OUTPUTS, outputs), reached(RUNS, runs)
    assert reaches(asked, *outcomes) == (rope >= asked or outputs >= asked)


def test_a_run_counts_where_nothing_was_compared():
    assert reaches(99, reached(RUNS, 99))
    assert not reaches(100, reached(RUNS, 99))
    assert not reaches(0, Passed(RULES))


def test_a_rope_with_a_gap_does_not_count():
    assert not reaches(99, reached(ROPE, 99), Unknown(ROPE, "one layer is unreadable"), reached(OUTPUTS, 9))


def test_a_grid_reaches_as_far_as_its_shorter_side():
    grid = reached(OUTPUTS, max_height=256, max_width=40)
    assert (reaches(39, grid), reaches(40, grid)) == (True, False)


def test_the_finding_gives_both_positions():
    [outcome] = reach_outcomes(4096, [reached(ROPE, 4095)])
    assert outcome.finding.code == "untested-range"
    assert outcome.finding.message == "Position 4,096 was asked for, and the file was checked up to 4,095."
