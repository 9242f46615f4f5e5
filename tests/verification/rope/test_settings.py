"""Frequencies that were made from known settings are described by those settings."""

import ml_dtypes
import numpy as np
import pytest
from formulas import ladder
from hypothesis import given
from hypothesis import strategies as st

from rope_export.detect.tables.fitting import Allowance, Fit
from rope_export.sources.spec_file import spec_variants
from rope_export.verification.rope.expectation import Expectation
from rope_export.verification.rope.settings import describe_frequency_difference

pytestmark = pytest.mark.quick

PLAIN = ladder(1e4, 16)


def text_spec(**parameters):
    return {"kind": "transformers", "head_dim": 32, "rope_parameters": {"rope_theta": 1e4} | parameters}


def described(frequencies, spec):
    [variant] = spec_variants(spec)
    count = len(frequencies)
    fitted = Fit(np.array(variant.rope.axes), frequencies, 1.0, np.full(count, 1e5), Allowance())
    return describe_frequency_difference(
        fitted, Expectation(variant.rope, Allowance(), np.arange(count)), variant, 9
    )


@given(st.integers(11, 99), st.integers(1, 6))
def test_a_round_theta_is_named(digits, power):
    theta = digits * 10**power
    assert described(ladder(theta, 16), text_spec()) == (
        f"the file has theta {theta:,}, and the model has theta 10,000"
    )


@given(st.integers(2, 64))
def test_a_linear_scaling_is_named_on_either_side(factor):
    scaling = f"linear, factor {factor}"
    assert described(PLAIN / factor, text_spec()) == f"the file has {scaling}, and the model has no scaling"
    assert described(PLAIN, text_spec(rope_type="linear", factor=factor)) == (
        f"the file has no scaling, and the model has {scaling}"
    )


@pytest.mark.parametrize(("name", "dtype"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_rounding_is_not_taken_for_a_setting(name, dtype):
    assert f"were rounded to {name}" in described(PLAIN.astype(dtype).astype(np.float64), text_spec())


def test_a_grid_has_a_base():
    frequencies = np.tile(2 * np.pi * ladder(50, 8), 2)
    spec = {"kind": "dinov3", "embed_dim": 32, "num_heads": 1}
    assert described(frequencies, spec) == "the file has base 50, and the model has base 100"


@pytest.mark.parametrize("wrong", [0.0, 0.25])
def test_what_no_setting_explains_is_told_by_its_pair(wrong):
    frequencies = np.where(np.arange(16) == 4, wrong, PLAIN)
    assert described(frequencies, text_spec()) == (
        f"1 of 16 frequencies differ: pair 4 has {wrong:g} in the file, and 0.1 in the model"
    )
