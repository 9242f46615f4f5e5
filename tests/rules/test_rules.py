import onnx_ir as ir
import pytest
from support import parse_graph

from rope_export.core.targets import parse_target
from rope_export.rules.interface import unused_input_findings
from rope_export.rules.structure import structure_findings
from rope_export.rules.target import target_findings
from rope_export.rules.validity import Checker, validity_findings

pytestmark = pytest.mark.quick

SIGNATURE = "g (float[2, 4] x) => (float[2, 4] y)"


def codes(findings):
    return [found.code for found in findings]


def test_rules_see_into_functions():
    model = parse_graph(
        f"{SIGNATURE} {{ y = local.f(x) }}"
        '<domain: "local", opset_import: ["": 18]> f (a) => (b) { n = RandomNormalLike(a) b = Tile(n, a) }'
    )
    assert codes(structure_findings(ir.from_proto(model))) == ["random", "tile"]


def test_the_full_checker_sees_an_ill_typed_node():
    model = parse_graph(f"{SIGNATURE} {{ one = Constant<value_int=1>() y = Add(x, one) }}")
    checker = Checker(model.SerializeToString(), ir.from_proto(model))
    assert codes(validity_findings(checker, parse_target("portable"))) == ["invalid"]


def test_an_input_that_only_a_dead_node_reads_is_dropped():
    model = parse_graph("g (float[2] x, float[2] grid) => (float[2] y) { dead = Neg(grid) y = Neg(x) }")
    [found] = unused_input_findings(ir.from_proto(model))
    assert "grid" in found.message


INTS = "a = Constant<value_ints=[0]>() b = Constant<value_ints=[4]>() c = Constant<value_ints=[2]>()"


@pytest.mark.parametrize(
    ("target", "opset", "text", "expected"),
    [
        ("rvc2", 16, f"{SIGNATURE} {{ y = Sinh(x) }}", "target-operator"),
        ("rvc4", 16, f"{SIGNATURE} {{ {INTS} y = Reshape<allowzero=1>(x, b) }}", "target-attribute"),
        ("rknn", 18, f"{SIGNATURE} {{ {INTS} y = Slice(x, a, b, a, c) }}", "target-attribute"),
        ("tensorrt", 25, f"{SIGNATURE} {{ y = Neg(x) }}", "opset"),
        ("qnn", 18, "g (float[n] x) => (float[n] y) { y = Neg(x) }", "target-shape"),
        ("coreml", 18, "g (float[1,1,1,1,1,1] x) => (float[1,1,1,1,1,1] y) { y = Relu(x) }", "target-type"),
    ],
)
def test_target_rules(target, opset, text, expected):
    model = ir.from_proto(parse_graph(text, opset))
    model.ir_version = 8
    assert codes(target_findings(model, parse_target(target))) == [expected]
    assert codes(target_findings(model, parse_target("portable"))) == []
