"""The rules that a target adds: the versions, operators, types and shapes that it can take."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from rope_export.core.targets import Target
from rope_export.onnx_files.nodes import all_nodes, fed_inputs, input_at, operator, read_by
from rope_export.rules.structure import FORBIDDEN
from rope_export.verdict import codes
from rope_export.verdict.findings import Finding, finding


def target_findings(model: ir.Model, target: Target) -> Iterator[Finding]:
    """Yield a finding for each thing in the model that the target cannot take."""
    yield from _version_findings("opset", model.opset_imports.get("", 0), target.max_opset, target)
    yield from _version_findings("IR version", model.ir_version, target.max_ir_version, target)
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
        # The structure rules already report the forbidden operators.
        if name not in listed and name not in FORBIDDEN and node.op_identifier() not in model.functions:
            yield finding(codes.TARGET_OPERATOR, f"{name} is not among the operators of {target.name}.", node)
        if problem := _form_problem(node, constants, target):
            yield finding(codes.TARGET_ATTRIBUTE, f"{problem}, which {target.name} lacks.", node)
        yield from _rank_findings(node, target)


def _version_findings(what: str, version: int, limit: int | None, target: Target) -> Iterator[Finding]:
    if limit and version > limit:
        yield finding(codes.OPSET, f"The graph has {what} {version}; {target.name} reads up to {limit}.")


def _rank_findings(node: ir.Node, target: Target) -> Iterator[Finding]:
    for value in node.outputs:
        if target.max_rank and value.shape is not None and len(value.shape) > target.max_rank:
            message = f"A tensor has rank {len(value.shape)}; {target.name} takes up to {target.max_rank}."
            yield finding(codes.TARGET_TYPE, message, node)


def _input_findings(value: ir.Value, target: Target) -> Iterator[Finding]:
    if target.static and (value.shape is None or not value.shape.is_static()):
        yield finding(codes.TARGET_SHAPE, f"Input {value.name} has the dynamic shape {value.shape}.")
    if value.dtype == ir.DataType.INT64 and target.index_type != "int64":
        yield finding(codes.WIDE_INDEX, f"Input {value.name} is int64.")
    if value.dtype == ir.DataType.BFLOAT16 and "bf16" not in target.dtypes:
        yield finding(codes.TARGET_TYPE, f"Input {value.name} is {value.dtype}, which {target.name} lacks.")


def _is_folded(node: ir.Node, constants: set[ir.Value], target: Target) -> bool:
    """Tell whether a converter evaluates the node ahead of time, so that it never reaches the device.

    Converters do so with whatever depends on no input.
    """
    if operator(node) == "Shape" and target.static:
        return True
    return _are_constant(read_by(node), constants)


def _are_constant(values: Iterable[ir.Value], constants: set[ir.Value]) -> bool:
    return all(value in constants or value.is_initializer() for value in values)


def _form_problem(node: ir.Node, constants: set[ir.Value], target: Target) -> str | None:
    """Return a phrase for a form of Reshape or Slice that the target lacks, if the node has one."""
    if operator(node) == "Reshape" and not target.allowzero and node.attributes.get_int("allowzero"):
        return "A Reshape has allowzero=1"
    if operator(node) != "Slice":
        return None

    bounds = [value for value in node.inputs[1:] if value is not None]
    if not target.computed_slice and not _are_constant(bounds, constants):
        return "A Slice has bounds that are not constant"
    steps_input = input_at(node, 4)
    if not target.strided_slice and steps_input is not None:
        steps = ir.convenience.get_const_tensor(steps_input)
        if steps is None or (steps.numpy() != 1).any():
            return "A Slice has a step other than 1"
    return None
