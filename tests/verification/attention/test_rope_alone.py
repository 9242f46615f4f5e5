"""A file that is RoPE and nothing else has no attention to show where its elements go."""

import numpy as np
import onnx
import pytest
from support import codes_of, edited, graph_of, run

from rope_export import check
from rope_export.core.sizes import Size

pytestmark = pytest.mark.quick

SHAPE = "shape = Shape(q)"
SWAP = "Transpose<perm = [0, 2, 1, 3]>"
GUARD = "square = Mul(x, x) factor = Div(x, square) q_rot = Mul(before, factor)"
ALONE = "tokens = Shape<start = 2, end = 3>(q) one = Constant<value_ints = [1]>() alone = Equal(tokens, one)"
AFTER = {
    "negated": ("q_rot = Neg(before)", "rope-layers"),
    "clipped": ("q_rot = Relu(before)", "rope-layers"),
    "heads for tokens": (f"{SHAPE} t = {SWAP}(before) q_rot = Reshape(t, shape)", "rope-layers"),
    "skipped in one token": (f"{ALONE} q_rot = Where(alone, q, before)", "rope-layers"),
    "halves exchanged": (
        "a, b = Split<axis = -1, num_outputs = 2>(before) q_rot = Concat<axis = -1>(b, a)",
        "rope-layers",
    ),
    "negated twice": ("t = Neg(before) q_rot = Neg(t)", None),
    "a guard": (f"x = Constant<value_floats = [1.0]>() {GUARD}", None),
    "halved, as if by a guard": (f"x = Constant<value_floats = [2.0]>() {GUARD}", "rope-layers"),
    "there and back": (f"t = {SWAP}(before) q_rot = {SWAP}(t)", None),
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "m.onnx").write_bytes(graph_of("llama-2", "fused", max_position=99))
    return tmp_path / "m.onnx"


def faults_of(file):
    return codes_of(check(file, against="llama-2", target="fused", rope_only=True))


@pytest.mark.parametrize(("nodes", "code"), AFTER.values(), ids=AFTER)
def test_the_way_to_the_output(nodes, code, file):
    assert faults_of(edited(file, nodes, rename="q_rot")) == {code} - {None}


def test_a_reshape_in_the_place_of_a_transpose(file):
    nodes = (
        f"{SHAPE} t = {SWAP}(q) other = Shape(t) mixed = Reshape(q, other) u = {SWAP}(mixed) "
        f"turned = RotaryEmbedding(u, COS, SIN) back = {SWAP}(turned) q_rot = Reshape(back, shape)"
    )
    _, cos, sin = next(n for n in onnx.load(file).graph.node if n.output[0] == "q_rot").input
    wrong = edited(file, nodes.replace("COS", cos).replace("SIN", sin), rename="q_rot")
    x = np.ones((1, 2, 3, 128), np.float32)
    right, actual = (run(each, q=x, k=x, position_ids=np.arange(3)[None])[0] for each in (file, wrong))
    assert np.abs(actual - right).max() > 1
    assert faults_of(wrong) == {"rope-layers"}


def test_q_and_k_exchanged(file):
    model = onnx.load(file)
    for node in model.graph.node:
        node.input[:] = [{"q": "k", "k": "q"}.get(name, name) for name in node.input]
    onnx.save(model, file)
    assert faults_of(file) == {"rope-layers"}


def test_two_tokens_are_not_two_axes(file):
    file.write_bytes(
        graph_of("llama-2", "fused", fixed=Size(2, batch=2, heads=2, kv_heads=2), max_position=99)
    )
    assert faults_of(file) == set()


SQUARE = Size(8, heads=8, kv_heads=8)


def test_half_of_the_heads_from_the_other_input(file):
    file.write_bytes(graph_of("llama-2", "fused", fixed=SQUARE, max_position=99))
    nodes = (
        "a, unused = Split<axis = 1, num_outputs = 2>(before) "
        "spare, b = Split<axis = 1, num_outputs = 2>(k_rot) "
        "q_rot = Concat<axis = 1>(a, b)"
    )
    assert faults_of(edited(file, nodes, rename="q_rot")) == {"rope-layers"}


def test_as_many_heads_as_tokens_and_a_rotation_by_the_head(file):
    file.write_bytes(graph_of("llama-2", "fused", fixed=SQUARE, max_position=99))
    _, *tables = next(n for n in onnx.load(file).graph.node if n.output[0] == "q_rot").input
    nodes = f"t = {SWAP}(q) turned = RotaryEmbedding(t, {', '.join(tables)}) q_rot = {SWAP}(turned)"
    assert faults_of(edited(file, nodes, rename="q_rot")) == {"rope-layers"}
