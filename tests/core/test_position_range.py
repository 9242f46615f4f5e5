"""The range as a pure value. The expected ends are those that the manual states."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rope_export import load
from rope_export.core.position_range import PositionRange, RangeOrigin
from rope_export.core.targets import parse_target
from rope_export.verification.against import Against
from rope_export.verification.file_range import OutputRange

pytestmark = pytest.mark.quick

YARN = """kind = "transformers"
head_dim = 8
max_position_embeddings = 100
[rope_parameters]
rope_type = "yarn"
factor = 4.0
original_max_position_embeddings = 100
"""


@pytest.mark.parametrize(
    ("name", "max_position", "last", "origin"),
    [
        ("llama-2", None, 4095, RangeOrigin.CONTEXT),
        ("llama-2", 0, 0, RangeOrigin.ASKED),
        ("llama-2", 9999, 9999, RangeOrigin.ASKED),
        ("dinov3-vits16", None, 255, RangeOrigin.IMAGE),
    ],
)
def test_the_range_that_is_judged(name, max_position, last, origin):
    judged = Against(load(name)).position_range(max_position)
    assert (judged.last, judged.origin) == (last, origin)


def test_yarn_stretches_the_range_and_a_spec_with_no_length_leaves_it_open(tmp_path):
    (tmp_path / "yarn.toml").write_text(YARN)
    (tmp_path / "open.toml").write_text('kind = "transformers"\nhead_dim = 8')
    assert Against(load(tmp_path / "yarn.toml")).position_range(None).count == 400
    assert not Against(load(tmp_path / "open.toml")).position_range(None).is_stated
    assert Against().position_range(None) is None


def test_a_layer_type_that_is_not_scaled_has_the_whole_models_range(tmp_path):
    spec = """kind = "transformers"
head_dim = 8
max_position_embeddings = 100000
[rope_parameters.sliding_attention]
rope_theta = 10000.0
[rope_parameters.full_attention]
rope_type = "yarn"
factor = 4.0
"""
    (tmp_path / "spec.toml").write_text(spec)
    for variant in load(tmp_path / "spec.toml"):
        assert variant.position_range().count == 400_000
        assert PositionRange.to_build(variant.rope).count == 400_000


@pytest.mark.parametrize(
    ("name", "target", "count"),
    [("llama-2", "portable", 131_072), ("pixtral", "qnn", 16_384), ("llama-3.1", "coreml", 2048)],
)
def test_the_range_that_is_built(name, target, count):
    assert PositionRange.to_build(load(name)[0].rope, parse_target(target)).count == count


@given(st.integers(1, 2**20), st.none() | st.integers(0, 2**20), st.booleans())
def test_outputs_are_compared_to_the_end_of_the_context_or_of_the_tables(
    context, last_in_tables, is_compared
):
    wanted = PositionRange.to_judge(None, context)
    last = OutputRange(wanted, is_compared, last_in_tables).last_position
    assert last == (context - 1 if last_in_tables is None else min(context - 1, last_in_tables))
