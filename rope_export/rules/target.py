"""The rules that a target adds."""

from collections.abc import Iterator

import onnx_ir as ir

from rope_export.core.targets import Target
from rope_export.onnx_files.nodes import all_nodes, fed_inputs, operator, read_by
from rope_export.rules.structure import FORBIDDEN
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding


def target_findings(model: ir.Model, target: Target) -> Iterator[Finding]:
    opset = model.opset_imports.get("", 0)
    for what, found, limit in (
        ("opset", opset, target.max_opset),
        ("IR version", model.ir_version, target.max_ir_version),
    ):
        if limit and found > limit:
            yield finding(codes.OPSET, f"The graph has {what} {found}; {target.name} reads up to {limit}.")
    for value in fed_inputs(model):
        yield from _input_findings(value, target)
    if target.operators is None:
        return
    listed = set(target.operators)
    constants = set[ir.Value]()
    for node in all_nodes(model):
        if _is_folded(node, constants, target):
            constants.update(node.outputs)
            continue
        name = operator(node)
        if name not in listed and name not in FORBIDDEN and node.op_identifier() not in model.functions:
            yield finding(codes.TARGET_OPERATOR, f"{name} is not among the operators of {target.name}.", node)
        if problem := _form_problem(node, constants, target):
            yield finding(codes.TARGET_ATTRIBUTE, f"{problem}, which {target.name} lacks.", node)
        for value in node.outputs:
            if target.max_rank and value.shape is not None and len(value.shape) > target.max_rank:
                message = (
                    f"A tensor has rank {len(value.shape)}; {target.name} takes up to {target.max_rank}."
                )
                yield finding(codes.TARGET_TYPE, message, node)


def _input_findings(value: ir.Value, target: Target) -> Iterator[Finding]:
    if target.static and (value.shape is None or not value.shape.is_static()):
        yield finding(codes.TARGET_SHAPE, f"Input {value.name} has the dynamic shape {value.shape}.")
    if value.dtype == ir.DataType.INT64 and target.index_type != "int64":
        yield finding(codes.WIDE_INDEX, f"Input {value.name} is int64.")
    if value.dtype == ir.DataType.BFLOAT16 and "bf16" not in target.dtypes:
        yield finding(codes.TARGET_TYPE, f"Input {value.name} is {value.dtype}, which {target.name} lacks.")


def _is_folded(node: ir.Node, constants: set[ir.Value], target: Target) -> bool:
    """Converters evaluate what depends on no input, so such a node never reaches the device."""
    if operator(node) == "Shape" and target.static:
        return True
    return all(value in constants or value.is_initializer() for value in read_by(node))


def _form_problem(node: ir.Node, constants: set[ir.Value], target: Target) -> str | None:
    if operator(node) == "Reshape" and not target.allowzero and node.attributes.get_int("allowzero"):
        return "A Reshape has allowzero=1"
    if operator(node) != "Slice":
        return None
    bounds = [value for value in node.inputs[1:] if value is not None]
    if not target.computed_slice and not all(v in constants or v.is_initializer() for v in bounds):
        return "A Slice has bounds that are not constant"
    if not target.strided_slice and len(node.inputs) > 4 and node.inputs[4] is not None:
        steps = ir.convenience.get_const_tensor(node.inputs[4])
        if steps is None or (steps.numpy() != 1).any():
            return "A Slice has a step other than 1"
    return None
