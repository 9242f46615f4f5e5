"""Rules for every graph, whatever its target: operators and types that have no place in it."""

from collections.abc import Iterator

import onnx_ir as ir

from rope_export.onnx_files.nodes import all_nodes, input_at, operator
from rope_export.onnx_files.operator_groups import RANDOM_OPERATORS
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding

FORBIDDEN = {
    "Tile": codes.TILE,
    **dict.fromkeys(("If", "Loop", "Scan"), codes.CONTROL_FLOW),
    **dict.fromkeys(RANDOM_OPERATORS, codes.RANDOM),
}
WIDE_TYPES = (ir.DataType.DOUBLE, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)


def structure_findings(model: ir.Model) -> Iterator[Finding]:
    """Yield a finding for each forbidden operator, random node, and float64 or complex tensor."""
    for value in model.graph.inputs:
        if value.dtype in WIDE_TYPES:
            yield finding(codes.WIDE_TYPE, f"Input {value.name} is {value.dtype}.")

    for node in all_nodes(model):
        if operator(node) in FORBIDDEN:
            yield finding(FORBIDDEN[operator(node)], f"The graph holds the operator {node.op_type}.", node)
        elif operator(node) == "Dropout" and _may_be_training(node):
            yield finding(codes.RANDOM, "A Dropout node may run in training mode.", node)
        for dtype in _introduced_types(node):
            if dtype in WIDE_TYPES:
                yield finding(codes.WIDE_TYPE, f"A {node.op_type} node brings in a {dtype} tensor.", node)
                break


def _may_be_training(node: ir.Node) -> bool:
    training = input_at(node, 2)
    if training is None:
        return False
    flag = ir.convenience.get_const_tensor(training)
    return flag is None or bool(flag.numpy().any())


def _introduced_types(node: ir.Node) -> Iterator[int | None]:
    """Yield the types that a node brings in: by an initializer, a tensor attribute or a type attribute."""
    yield from (value.dtype for value in node.inputs if value is not None and value.is_initializer())
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.TENSOR:
            yield attribute.as_tensor().dtype
        elif attribute.name in ("to", "dtype", "output_datatype") and attribute.value in WIDE_TYPES:
            yield ir.DataType(attribute.value)
