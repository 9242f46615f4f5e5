"""A long range costs time in proportion to it, and little memory, and is still compared at every position."""

import numpy as np
import onnx
import pytest
from net_reference import Net, spec_file
from nets import net_file
from support import codes_of, finding_of, parse_graph

from rope_export import check, fix
from rope_export.runtimes.weightless import blocks
from rope_export.runtimes.weightless.operators import Operators

pytestmark = pytest.mark.quick

REMAKING = Net(layers=1, spelling="grouped query", positions="past")
LAST = 70_000
PAIRS = 4
# Each makes the angles `[tokens, pairs]` from the positions `[tokens]`, as one exporter does.
OUTER_PRODUCTS = {
    "Mul": "column = Unsqueeze(positions, one) angles = Mul(column, frequencies)",
    "Einsum": 'angles = Einsum<equation = "i,j->ij">(positions, frequencies)',
    "MatMul": "row = Unsqueeze(positions, zero) column = Unsqueeze(frequencies, one) "
    "product = MatMul(column, row) angles = Transpose(product)",
    "Reshape": "column = Reshape(positions, as_column) angles = MatMul(column, frequency_row)",
}


def prompt_only_file(path, outer_product, wrong_position=-1):
    """Write a rotation that counts its own positions. One of them may be off by one."""
    frequencies = ", ".join(map(str, 1e4 ** (-np.arange(PAIRS) / PAIRS)))
    model = parse_graph(f"""
        rope (float[1, 1, tokens, 8] q) => (float[1, 1, tokens, 8] q_rot)
        <float[4] frequencies = {{{frequencies}}}, float[1, 4] frequency_row = {{{frequencies}}},
         int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] as_column = {{-1, 1}},
         int64 start = {{0}}, int64 step = {{1}}, int64 axis = {{2}}, int64 wrong = {{{wrong_position}}}> {{
            shape = Shape(q) length = Gather(shape, axis) counted = Range(start, length, step)
            is_wrong = Equal(counted, wrong) offset = Cast<to = 7>(is_wrong) ids = Add(counted, offset)
            positions = Cast<to = 1>(ids)
            {OUTER_PRODUCTS[outer_product]}
            both = Concat<axis = -1>(angles, angles) cos = Cos(both) sin = Sin(both)
            first, second = Split<axis = -1, num_outputs = 2>(q) negated = Neg(second)
            swapped = Concat<axis = -1>(negated, first)
            straight = Mul(q, cos) crossed = Mul(swapped, sin) q_rot = Add(straight, crossed)
        }}""")
    onnx.save(model, path)
    return path


@pytest.fixture
def result_sizes(monkeypatch):
    """The elements of each array that a Cos node gives."""
    sizes = []
    run = Operators.run

    def recording(operators, node, inputs):
        results = run(operators, node, inputs)
        if node.op_type == "Cos":
            sizes.append(results[0].size)
        return results

    monkeypatch.setattr(Operators, "run", recording)
    return sizes


@pytest.fixture
def plain_spec(tmp_path, monkeypatch):
    # These tables are narrow, and would otherwise count as small.
    monkeypatch.setattr(blocks, "SMALL_ELEMENTS", 2 * LAST)
    return spec_file(Net(2 * PAIRS, PAIRS), tmp_path / "rope.toml")


@pytest.mark.parametrize("outer_product", OUTER_PRODUCTS)
def test_the_tables_of_a_long_prompt_are_never_whole(outer_product, plain_spec, result_sizes, tmp_path):
    file = prompt_only_file(tmp_path / "m.onnx", outer_product)
    report = check(file, against=plain_spec, rope_only=True, max_position=LAST)
    assert report.passed
    assert max(result_sizes) < LAST * 2 * PAIRS


@pytest.mark.parametrize("position", [8191, 8192, LAST])
def test_one_wrong_position_of_a_long_prompt_is_found(position, plain_spec, tmp_path):
    file = prompt_only_file(tmp_path / "m.onnx", "MatMul", position)
    report = check(file, against=plain_spec, rope_only=True, max_position=LAST)
    assert f"at position {position:,}" in finding_of(report, "rope-positions").message


def remaking_file(tmp_path):
    """Write a GroupQueryAttention that computes its tables for the whole sequence at each step."""
    net = REMAKING
    model = onnx.load(net_file(net, tmp_path / "m.onnx"))
    attention = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    tables = parse_graph(f"""
        tables (int32 {attention.input[6]}) => (float cos, float sin) {{
            start = Constant<value_float = 0.0>() step = Constant<value_float = 1.0>()
            one = Constant<value_ints = [1]>()
            frequencies = Constant<value_floats = {net.frequencies().tolist()}>()
            length = Cast<to = 1>({attention.input[6]}) positions = Range(start, length, step)
            {OUTER_PRODUCTS["Mul"]}
            cos = Cos(angles) sin = Sin(angles)
        }}""")
    attention.input[7:9] = ["cos", "sin"]
    place = list(model.graph.node).index(attention)
    for node in reversed(tables.graph.node):
        model.graph.node.insert(place, node)
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx", spec_file(net, tmp_path / "rope.toml")


def test_a_file_that_remakes_its_tables_is_swept_in_few_steps(result_sizes, tmp_path):
    file, spec = remaking_file(tmp_path)
    count = 2**19
    report = check(file, against=spec, rope_only=True, max_position=count - 1, target="onnxruntime")
    assert report.passed
    assert next(each for each in report.coverage if each.evidence == "rope").max_position == count - 1
    # Steps of 16,384 tokens would compute 16 times the rows of the range.
    assert sum(result_sizes) < 12 * count * REMAKING.pairs


def test_past_its_limit_such_a_file_does_not_pass(tmp_path):
    file, spec = remaking_file(tmp_path)
    limit = 2**27 // REMAKING.pairs
    report = check(file, against=spec, rope_only=True, max_position=limit, target="onnxruntime")
    assert not report.passed
    assert f"is compared up to position {limit - 1:,}" in finding_of(report, "untested-range").message


def test_a_million_tokens_are_not_run_to_reach_the_last_position(tmp_path):
    file = net_file(Net(layers=1, positions="past"), tmp_path / "m.onnx")
    for report in (
        check(file, max_position=10**6),
        fix(file, output=tmp_path / "out.onnx", max_position=10**6),
    ):
        assert not report.passed
        assert "untested-range" in codes_of(report)
        assert any("more than 262,144 tokens" in case.reason for case in report.cases)


def test_tables_that_end_before_the_probes_do_are_only_short(tmp_path):
    (tmp_path / "open.toml").write_text('kind = "transformers"\nhead_dim = 16')
    file = net_file(Net(layers=1, tables="stored", rows=6), tmp_path / "m.onnx")
    report = check(file, against=tmp_path / "open.toml", rope_only=True)
    assert report.passed
    assert "stops after position 5" in finding_of(report, "rope-range").message
