import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import codes_of, operators, parse_graph, run

from rope_export import check, fix

pytestmark = pytest.mark.quick

TABLES = """
    w = Constant<value_floats=[1.0, 0.1, 0.01, 0.001, 1.0, 0.1, 0.01, LAST]>()
    axes = Constant<value_ints=[1, 3]>()
    p = Cast<to=1>(position_ids) column = Unsqueeze(p, axes) angles = Mul(column, w)
    cos = Cos(angles) [wave] sin = Sin(angles)
"""
ROTATION = """
    a, b = Split<axis=-1, num_outputs=2>(x) minus = Neg(b) swapped = Concat<axis=-1>(minus, a)
    straight = Mul(x, cos) crossed = Mul(swapped, sin) y = Add(straight, crossed)
"""
SHAPE = "float[batch, 2, tokens, 8]"


def saved(tmp_path, body, last="0.001", more_outputs=""):
    signature = f"g ({SHAPE} x, int64[batch, tokens] position_ids) => ({SHAPE} y{more_outputs})"
    onnx.save(parse_graph(f"{signature} {{ {TABLES.replace('LAST', last)} {body} }}"), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_the_real_thing_is_fused(tmp_path):
    report = fix(saved(tmp_path, ROTATION), tmp_path / "out.onnx", target="fused")
    assert "RotaryEmbedding" in operators(tmp_path / "out.onnx")
    np.testing.assert_allclose(report.ropes[0].frequencies, [1, 0.1, 0.01, 0.001], rtol=2e-7)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"body": "waves = Add(cos, sin) y = Add(x, waves)"}, "wave: it does not rotate q or k"),
        ({"body": ROTATION, "last": "0.00101"}, "rotate by different angles"),
        ({"body": ROTATION.replace("Neg", "Identity")}, "rotate by different angles"),
        ({"body": ROTATION + "[spy] z = Relu(swapped)", "more_outputs": f", {SHAPE} z"}, "also read by spy"),
    ],
    ids=["added sinusoid", "halves differ", "no sign", "shared intermediate"],
)
def test_a_look_alike_stays(tmp_path, changes, reason):
    file = saved(tmp_path, **changes)
    report = fix(file, tmp_path / "out.onnx", target="fused")
    assert operators(tmp_path / "out.onnx") == operators(file)
    assert report.changed == []
    assert any(rope.frequencies for rope in report.ropes) == ("spy" in reason)
    assert any(reason in line for line in report.left_alone)


def test_a_tile_whose_repeats_are_data_stays(tmp_path):
    model = parse_graph("g (float[n, 3] x, int64[2] counts) => (float[a, b] y) { y = Tile(x, counts) }")
    onnx.save(model, tmp_path / "m.onnx")
    report = fix(tmp_path / "m.onnx", tmp_path / "out.onnx")
    assert codes_of(report) == {"tile"}
    assert "repeats are data" in report.left_alone[0]
    assert not (tmp_path / "out.onnx").exists()
    assert fix(tmp_path / "m.onnx", tmp_path / "out.onnx", ignore="tile").passed
    assert operators(tmp_path / "out.onnx") == ["Tile"]


def test_a_model_with_no_rope_gives_the_same_outputs(tmp_path):
    onnx.save(parse_graph("g (float[n, t] x) => (float[n, t] y) { y = Softmax(x) }"), tmp_path / "m.onnx")
    assert fix(tmp_path / "m.onnx", tmp_path / "out.onnx", target="fused").passed
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.testing.assert_array_equal(run(tmp_path / "out.onnx", x=x), run(tmp_path / "m.onnx", x=x))
    assert "No RoPE was found in the file." in check(tmp_path / "out.onnx").notes


@settings(max_examples=15)
@given(st.lists(st.integers(1, 20), min_size=2, max_size=2), st.booleans())
def test_any_tile_becomes_an_equal_graph(tmp_path_factory, repeats, from_shape):
    folder = tmp_path_factory.mktemp("tile")
    counts = "s = Shape(x) r = Min(s, c)" if from_shape else "r = Identity(c)"
    body = f"c = Constant<value_ints={repeats}>() {counts} y = Tile(x, r)"
    onnx.save(parse_graph(f"g (float[n, t] x) => (float[a, b] y) {{ {body} }}"), folder / "m.onnx")
    fix(folder / "m.onnx", folder / "out.onnx").raise_for_failure()
    x = np.arange(20, dtype=np.float32).reshape(4, 5)
    expected = np.tile(x, np.minimum(repeats, x.shape) if from_shape else repeats)
    np.testing.assert_array_equal(run(folder / "out.onnx", x=x)[0], expected)


BRANCHES = (
    "then_branch = t () => (float[n] u) { u = Neg(x) }, else_branch = e () => (float[n] v) { v = Abs(x) }"
)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[n] x) => (float[n] y) { s = Size(x) LIMIT }",
        "g (float[n] x) => (float[n] y) <float[7] stale> { stale = Relu(x) s = Size(stale) LIMIT }",
        "g (float[n] x, int64 s) => (float[n] y) <int64 s = {1}> { LIMIT }",
    ],
    ids=["a dynamic size", "a stale declared shape", "an input with a default"],
)
def test_an_if_that_can_go_either_way_stays(tmp_path, text):
    body = f"k = Constant<value_int=5000>() c = Less(s, k) y = If<{BRANCHES}>(c)"
    onnx.save(parse_graph(text.replace("LIMIT", body)), tmp_path / "m.onnx")
    assert "control-flow" in codes_of(fix(tmp_path / "m.onnx", tmp_path / "out.onnx"))


def test_a_shape_that_depends_on_a_mask_is_not_made_constant(tmp_path):
    body = """zero = Constant<value_ints=[0]>() one = Constant<value_ints=[1]>()
        count = ReduceSum<keepdims=0>(mask, one) kept = Slice(x, zero, count, one)
        size = Size(kept) y = Cast<to=1>(size)"""
    onnx.save(
        parse_graph(f"g (float[1, n] x, int64[1, n] mask) => (float y) {{ {body} }}"), tmp_path / "m.onnx"
    )
    fix(tmp_path / "m.onnx", tmp_path / "out.onnx", length=4).raise_for_failure()
    assert run(tmp_path / "out.onnx", x=np.ones((1, 4), np.float32), mask=np.array([[1, 1, 0, 0]])) == [2]


def test_a_file_that_runs_at_one_size_only_is_not_written(tmp_path):
    body = "s = Constant<value_ints=[-1, 7]>() y = Reshape(x, s)"
    onnx.save(parse_graph(f"g (float[n, t] x) => (float[n, t] y) {{ {body} }}"), tmp_path / "m.onnx")
    assert "run-failed" in codes_of(fix(tmp_path / "m.onnx", tmp_path / "out.onnx"))
